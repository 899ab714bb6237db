#pragma once

#include <optional>

#include "checkpoint/output_folder.h"
#include "comm/communicator.h"
#include "core/file_lock.h"
#include "core/text.h"
#include "runtime/config/config.h"

namespace zrun {

// A job's hold on its output_dir, and the rules for what earlier runs left there. Every call is collective.
class OutputClaim {
 public:
  // Throws if another job has the folder, or if a rank does not see it.
  OutputClaim(const Config& config, Communicator& communicator, FileSystem& files);

  // A checkpoint in the folder makes it, and those before it, this run's past. Without one, this throws if
  // results are in the way that the config does not give up.
  void continue_from(const std::optional<Path>& checkpoint);

  // A checkpoint that this run has fetched into the folder.
  void spare(const Path& checkpoint);

  // Moves checkpoints that are not this run's past out of its way. Called once nothing can refuse the run.
  void make_way(const Notify& notify);

  // With overwrite_output_dir, deletes those checkpoints. Called once the new model is safe.
  void finish(const Notify& notify);

 private:
  // What an automatic resume has skipped may only have been unreadable for a moment.
  bool deletes_set_aside() const {
    return config_.overwrite_output_dir && !config_.auto_resume_from_checkpoints;
  }
  void take_folder();
  void refuse_to_overwrite() const;

  const Config& config_;
  Communicator& communicator_;
  FileSystem& files_;
  OutputFolder folder_;
  // These are rank 0's.
  std::optional<FileLock> lock_;
  Range own_steps_;
  std::optional<Path> set_aside_;
};

}  // namespace zrun
