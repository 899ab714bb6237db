#pragma once

#include "core/stopwatch.h"
#include "runtime/session/checkpoints/folder_save.h"
#include "runtime/session/checkpoints/output_claim.h"
#include "runtime/session/checkpoints/pruner.h"
#include "runtime/train/disk_budget.h"
#include "runtime/train/publishing/publisher.h"
#include "runtime/train/reporting/training_log.h"
#include "sharding/engine.h"

namespace zrun {

// Decides when a run's state is written, tried again and deleted. Every call is collective.
//
// A checkpoint that fails is only a warning: stopping would lose the steps since the last one.
class Saver {
 public:
  struct Parts {
    const RunSetup& setup;
    const TrainingLog& log;
    const Engine& engine;
    Device& device;
    Communicator& communicator;
    FileSystem& files;
    OutputClaim& claim;
    Publisher* publisher = nullptr;
    Notify notify;
    Trace* trace = nullptr;
  };

  // Checks the free space, and allocates what saving needs.
  explicit Saver(Parts parts);

  // The newest checkpoint in output_dir, if the run publishes checkpoints. Not collective.
  void offer_to_hub() const;

  // Before the state changes. Waits until what is being saved has been read out.
  void release_state();

  // After every step. Begins a checkpoint if one is due, and never waits for another reason.
  void step_done();

  // Whether more than max_unsaved_minutes would be unsaved if a checkpoint began only after one more step
  // of this length. Not collective.
  bool is_overdue(double step_seconds) const;
  void begin_rolling_checkpoint();

  // After a failed save: a sentence on what a resume would find. Not collective.
  std::string describe_what_is_left() const;

  // Saves the present state unless that is done, and waits. Returns whether a checkpoint holds it.
  bool save_now();

  // Waits for the checkpoint that is under way.
  void finish();

  // If that fails and no checkpoint holds the last step, it keeps trying for a while, or until `cancelled`.
  void save_model(const std::function<bool()>& cancelled);

  // Applies save_total_limit once more, to checkpoints that were still needed, and waits. Not collective.
  void tidy_up();

 private:
  // A scheduled checkpoint leaves room for the model. After a stop, none follows.
  enum class Occasion { scheduled, rolling, stop };

  SaveOrder make_order();
  bool is_saved() const { return saved_in_ && saved_updates_ == parts_.log.progress().updates(); }
  void secure_folder();
  void begin_checkpoint(Occasion occasion);
  void start_writing(Occasion occasion);
  void advance(bool wait);
  void note_failure(int64_t step, const Error& error);
  void prune();
  void begin_pruning();
  void check_space(const std::function<void()>& check);
  void write_model();

  Parts parts_;
  const Config& config_;
  OutputFolder& folder_;
  proto::RunFacts facts_;
  ModelFiles model_;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Event> updated_;
  RankState state_;
  std::optional<StateCopy> copy_;
  DiskBudget budget_;
  Pruner pruner_;

  int64_t saved_step_ = 0;
  int64_t saved_updates_ = 0;
  std::optional<Path> saved_in_;
  Stopwatch since_saved_;
  Stopwatch since_last_try_;  // From the moment whose state the last checkpoint has, or would have had.
  std::optional<double> last_save_seconds_;
  bool last_try_failed_ = false;
  bool is_displaced_ = false;
  int64_t proven_step_ = 0;  // Its weights have given a finite step, so a run that diverges keeps them.
  int64_t pruned_for_step_ = 0;
  int64_t retry_step_ = 0;
  int64_t retry_gap_ = 0;

  // Of the save that is under way.
  Occasion occasion_ = Occasion::scheduled;
  int64_t saving_updates_ = 0;
  bool holds_state_ = false;
  double waited_seconds_ = 0;
  std::optional<FolderSave> save_;
};

}  // namespace zrun
