#pragma once

#include <optional>

#include "checkpoint/folder_writer.h"
#include "runtime/output_claim.h"
#include "runtime/run_setup.h"
#include "runtime/training_log.h"

namespace zrun {

// Writes checkpoints and the final model, with all ranks. Every call is collective, and fails on all ranks
// or on none.
class Saver {
 public:
  // Claims output_dir, and checks that all ranks can write there and that no earlier result is in the way.
  Saver(const Config& config, Communicator& communicator, FileSystem& files, Notify notify);

  // See OutputClaim::make_way.
  void make_way();

  // A failure is only a warning: stopping would lose the steps since the last checkpoint, and the disk may
  // have room by the next.
  void save_checkpoint(const RunSetup& setup, const TrainingLog& log, const RankState& state);

  bool has_saved_since(int64_t step) const { return saved_step_ >= step; }

  // Applies save_total_limit. Call it once the newest checkpoint's weights have given a finite step, so that
  // a diverged run cannot push out its last good checkpoint.
  void prune_checkpoints();

  void save_model(const RunSetup& setup, const TrainingLog& log, const RankState& state);

 private:
  enum class Contents { model, checkpoint };

  void stage(Contents contents, const RunSetup& setup, const TrainingLog& log, const RankState& state);
  void try_to(std::string_view action, const std::function<void()>& collective_work);

  const Config& config_;
  Communicator& communicator_;
  FileSystem& files_;
  Notify notify_;
  OutputFolder folder_;
  std::optional<OutputClaim> claim_;  // On rank 0.
  int64_t saved_step_ = 0;
  bool pruning_due_ = false;
};

}  // namespace zrun
