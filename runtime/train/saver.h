#pragma once

#include "core/stopwatch.h"
#include "runtime/train/disk_budget.h"
#include "runtime/train/reporting/training_log.h"
#include "runtime/train/setup/output_claim.h"

namespace zrun {

// Decides when a run saves, retries a failed save and deletes old checkpoints. The CheckpointStore does the
// work. Calls are collective unless their comment says otherwise.
//
// A failed checkpoint is only a warning, because stopping would lose the steps since the last one.
class Saver {
 public:
  // Checks the free space, and allocates what saving needs.
  Saver(const RunSetup& setup, TrainingLog& log, Session& session, CheckpointStore& store, OutputClaim& claim,
        Notify notify);

  // Call this before the state changes. Waits until the state that is being saved has been read.
  void release_state();

  // Call this after every step and its evaluation. Begins a checkpoint if one is due. With early stopping,
  // the last step comes sooner than planned.
  void step_done(bool is_last);

  // Whether more than max_unsaved_minutes would be unsaved if a checkpoint began only after one more step of
  // this length. Not collective.
  bool is_overdue(double step_seconds) const;
  void begin_rolling_checkpoint() { begin_checkpoint(Occasion::rolling); }

  // For the error after a failed save: a sentence on what a resume would find. Not collective.
  std::string describe_what_is_left() const;

  // Saves the present state unless it is saved already, and waits. Returns whether a checkpoint holds it.
  bool save_now();

  // Waits for the checkpoint that is under way.
  void finish();

  // Gives the session the weights of the best checkpoint, for the final model. It cannot train afterwards.
  void load_best_weights();

  // If this fails and no checkpoint holds the last step, it keeps trying for a while, or until `cancelled`.
  void save_model(const std::function<bool()>& cancelled);

  // Deletes the old checkpoints that an upload still needed earlier, and waits. Not collective.
  void prune_after_uploads();

 private:
  // A scheduled checkpoint leaves room for the final model. After a stop, no model follows. A checkpoint
  // that is saved only for being the best is a rolling one, which is kept until a better one exists.
  enum class Occasion { scheduled, rolling, best, stop };

  SmallFiles small_files() const;
  bool is_saved() const { return saved_in_ && saved_updates_ == log_.progress().updates(); }
  bool is_rolling() const { return occasion_ == Occasion::rolling || occasion_ == Occasion::best; }
  bool is_at_best() const {
    return session_.steps() > 0 && log_.progress().best().step() == session_.steps();
  }
  void secure_folder();
  void begin_checkpoint(Occasion occasion);
  void start_writing(Occasion occasion);
  void advance(bool block);
  void note_failure(int64_t step, const Error& error);
  void give_up_best(int64_t unsaved_step);
  void prune_once_for_each_save();
  void begin_pruning();
  void check_space(const std::function<void()>& check);
  void write_model();

  const RunSetup& setup_;
  const SavingSection& saving_;
  TrainingLog& log_;
  Session& session_;
  JobControl& job_;
  CheckpointStore& store_;
  OutputClaim& claim_;
  Notify notify_;
  proto::RunFacts facts_;
  DiskBudget budget_;

  int64_t saved_step_ = 0;
  int64_t saved_updates_ = 0;
  std::optional<Path> saved_in_;
  Stopwatch since_saved_;
  Stopwatch since_last_try_;  // Runs from the moment whose state the last checkpoint has, or would have had.
  std::optional<double> last_save_seconds_;
  bool last_try_failed_ = false;
  bool is_displaced_ = false;
  int64_t proven_step_ = 0;  // See Retention.
  proto::BestEvaluation saved_best_;
  bool has_taken_last_step_ = false;
  bool has_loaded_best_ = false;
  int64_t pruned_for_step_ = 0;
  int64_t retry_step_ = 0;
  int64_t retry_gap_ = 0;

  // These describe the save that is under way.
  Occasion occasion_ = Occasion::scheduled;
  int64_t saving_step_ = 0;
  int64_t saving_updates_ = 0;
  std::optional<proto::BestEvaluation> saving_best_;
  bool holds_state_ = false;
  double waited_seconds_ = 0;
};

}  // namespace zrun
