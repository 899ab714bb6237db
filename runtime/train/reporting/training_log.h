#pragma once

#include <optional>

#include "checkpoint/saved_state.h"
#include "core/json.h"
#include "core/text.h"
#include "runtime/train/setup/batch.h"
#include "runtime/train/setup/step_plan.h"

namespace zrun {

struct StepRecord {
  int64_t step = 0;
  double loss = 0;
  double gradient_norm = 0;
  double learning_rate = 0;
  bool skipped = false;
  bool has_high_loss = false;  // By loss_watchdog_threshold.
  TokenCounts tokens;
  double seconds = 0;
  double flops = 0;
};

// The figures of this rank's device that the log records.
struct DeviceFigures {
  int64_t allocated_bytes = 0;
  double matmul_flops = 1;  // Measured on one of the model's matmuls.
  std::function<int64_t()> peak_bytes = [] { return 0; };
};

// exp(loss) to five places, as axolotl logs it.
double perplexity(double loss);

// The id of the run's trackers in a trainer_state.json, or "".
std::string tracker_id_in(const Json& trainer_state);

// How far a run has come, and its trainer_state.json in the layout that transformers reads.
class TrainingLog {
 public:
  TrainingLog(const StepPlan& plan, int64_t parameters, int ranks)
      : plan_(plan), parameters_(parameters), ranks_(ranks) {}

  void describe_device(DeviceFigures figures) { device_ = std::move(figures); }
  void restore(SavedState& checkpoint, const Notify& notify);

  // Resets the divergence counters, for a run that resumes with other settings.
  void forget_bad_steps();

  void set_stream_position(const proto::StreamPosition& position) { *progress_.mutable_stream() = position; }

  // If the step ends an entry of the log, returns that entry's mean loss.
  std::optional<double> add_step(const StepRecord& record);
  void add_evaluation(double loss, double seconds);
  void set_best(const proto::BestEvaluation& best) { *progress_.mutable_best() = best; }

  // The id that names this run to the experiment trackers, or "". A checkpoint keeps it.
  const std::string& tracker_id() const { return tracker_id_; }
  void set_tracker_id(std::string id) { tracker_id_ = std::move(id); }

  const proto::Progress& progress() const { return progress_; }
  const Json& history() const { return history_; }
  const Json& last_entry() const { return history_.back(); }
  std::string trainer_state() const;

 private:
  const StepPlan& plan_;

  int64_t parameters_;
  int ranks_;
  DeviceFigures device_;
  proto::Progress progress_;
  Json history_ = Json::array();
  std::string tracker_id_;
  int64_t unlogged_trainable_tokens_ = 0;
  double unlogged_seconds_ = 0;
  double unlogged_flops_ = 0;
};

}  // namespace zrun
