#pragma once

#include <optional>

#include "checkpoint/folder_writer.h"
#include "checkpoint/output_folder.h"
#include "core/file_lock.h"
#include "runtime/run_setup.h"
#include "runtime/training_log.h"

namespace zrun {

// Writes checkpoints and the final model, with all ranks. Every call is collective, and fails on all ranks
// or on none.
class Saver {
 public:
  // Claims output_dir, and checks that all ranks can write there and that no earlier result is in the way.
  Saver(const Config& config, Communicator& communicator, FileSystem& files);

  // With overwrite_output_dir. It is a call of its own, so that a run which fails to start removes nothing.
  void remove_earlier_checkpoints();

  Path save_checkpoint(const RunSetup& setup, const TrainingLog& log, const RankState& state);
  void save_model(const RunSetup& setup, const TrainingLog& log, const RankState& state);

 private:
  enum class Contents { model, checkpoint };

  void claim_folder();
  void refuse_to_overwrite() const;
  bool resumes_in_place() const;
  void stage(Contents contents, const RunSetup& setup, const TrainingLog& log, const RankState& state);

  const Config& config_;
  Communicator& communicator_;
  FileSystem& files_;
  OutputFolder folder_;
  std::optional<FileLock> lock_;
};

}  // namespace zrun
