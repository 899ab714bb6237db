#pragma once

#include <optional>

#include "checkpoint/output_folder.h"
#include "core/file_lock.h"
#include "core/text.h"
#include "runtime/config.h"

namespace zrun {

// A job's hold on its output_dir, and the rules for what earlier runs left there. Rank 0 has one.
class OutputClaim {
 public:
  // Throws if another job has the folder, or if results are in the way that the config does not give up.
  OutputClaim(const Config& config, FileSystem& files);

  // Moves checkpoints that are not this run's past out of its way. Called once nothing can refuse the run.
  void make_way(const Notify& notify);

  // With overwrite_output_dir, deletes those checkpoints. Called once the new model is safe.
  void finish(const Notify& notify);

 private:
  void refuse_to_overwrite() const;

  const Config& config_;
  OutputFolder folder_;
  FileLock lock_;
  std::optional<int64_t> resumed_step_;  // If the run resumes from one of this folder's checkpoints.
  std::optional<Path> set_aside_;
};

}  // namespace zrun
