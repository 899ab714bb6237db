#pragma once

#include <optional>

#include "runtime/config/config.h"
#include "runtime/session/checkpoints/checkpoint_store.h"

namespace zrun {

// A job's claim on its output_dir, and the rules for the results that earlier runs left there. Every call is
// collective.
class OutputClaim {
 public:
  // Throws if another job has the folder, or if the ranks cannot save into it together.
  OutputClaim(const Config& config, CheckpointStore& store, JobControl& job, Notify notify);

  // If the checkpoint is in the folder, it and the earlier ones belong to this run. Otherwise this throws if
  // the folder holds results, unless overwrite_output_dir is set.
  void continue_from(const std::optional<Path>& checkpoint);

  // Keeps a checkpoint that this run has downloaded into the folder.
  void spare(const Path& checkpoint);

  // Moves other runs' checkpoints into a subfolder. Call it once nothing can refuse the run any more.
  void make_way(bool has_steps_left);

  // Whether the model of this run supersedes the one in the folder. Not collective.
  EarlierModel fate_of_earlier_model(const std::string& run_id) const;

  enum class Status {
    held,
    renewed,    // The folder was moved or deleted, and has been made again.
    displaced,  // Another job has its name, and the store now uses a new folder beside it.
  };
  // Before each save, while none is under way. `saved_step` is that of the run's newest checkpoint.
  Status secure(const std::string& run_id, int64_t saved_step);

  // With overwrite_output_dir, deletes the checkpoints that make_way() moved. Call it once the new model is
  // saved.
  void finish();

 private:
  // What an automatic resume has skipped may only have been unreadable for a moment.
  bool deletes_set_aside() const {
    return saving_.overwrite_output_dir && !saving_.auto_resume_from_checkpoints;
  }
  void refuse_inputs_in_folder(const Config& config) const;
  void refuse_to_overwrite() const;
  bool has_no_other_results(const std::string& run_id, int64_t saved_step) const;
  void claim_folder_beside();

  const SavingSection& saving_;
  JobControl& job_;
  FileSystem& files_;
  Notify notify_;
  OutputFolder& folder_;
  // Only rank 0 sets these.
  Range own_steps_;
  std::optional<Path> set_aside_;
};

}  // namespace zrun
