#pragma once

#include <optional>

#include "checkpoint/output_folder.h"
#include "comm/communicator.h"
#include "core/text.h"
#include "runtime/config/config.h"

namespace zrun {

// A job's hold on its output_dir, and the rules for what earlier runs left there. Every call is collective.
class OutputClaim {
 public:
  // Throws if another job has the folder, or if the ranks cannot save into it together.
  OutputClaim(const Config& config, Communicator& communicator, FileSystem& files, Notify notify);

  // Rank 0's holds the claim.
  OutputFolder& folder() { return folder_; }

  // A checkpoint in the folder makes it, and those before it, this run's past. Without one, this throws if
  // results are in the way that the config does not give up.
  void continue_from(const std::optional<Path>& checkpoint);

  // A checkpoint that this run has fetched into the folder.
  void spare(const Path& checkpoint);

  // Moves checkpoints that are not this run's past out of its way. Called once nothing can refuse the run.
  void make_way(bool has_steps_left);

  // Whether the model of this run supersedes the one in the folder. Not collective.
  EarlierModel fate_of_earlier_model(const std::string& run_id) const;

  enum class Tenure {
    held,
    renewed,    // The folder was moved or deleted, and has been made again.
    displaced,  // Another job has its name, and folder() is now a new one beside it.
  };
  // Before each save, while none is under way. `saved_step` is that of the run's newest checkpoint.
  Tenure secure(const std::string& run_id, int64_t saved_step);

  // With overwrite_output_dir, deletes those checkpoints. Called once the new model is safe.
  void finish();

 private:
  // What an automatic resume has skipped may only have been unreadable for a moment.
  bool deletes_set_aside() const {
    return config_.saving.overwrite_output_dir && !config_.saving.auto_resume_from_checkpoints;
  }
  void take_folder();
  void refuse_to_overwrite() const;
  bool has_no_other_results(const std::string& run_id, int64_t saved_step) const;
  void claim_folder_beside();

  const Config& config_;
  Communicator& communicator_;
  FileSystem& files_;
  Notify notify_;
  OutputFolder folder_;
  // These are rank 0's.
  Range own_steps_;
  std::optional<Path> set_aside_;
};

}  // namespace zrun
