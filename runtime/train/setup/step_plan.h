#pragma once

#include <functional>

#include "runtime/config/config.h"

namespace zrun {

// What happens at each step, from 1 to total_steps(). Nothing here depends on the number of ranks.
class StepPlan {
 public:
  using SamplesInEpoch = std::function<int64_t(int64_t epoch)>;

  StepPlan(const Config& config, int64_t training_samples, int64_t global_batch_size)
      : StepPlan(config, training_samples, {}, global_batch_size) {}
  // For epochs of different lengths, as with packing. `samples_in` is called lazily, once for each epoch, in
  // order.
  StepPlan(const Config& config, const SamplesInEpoch& samples_in, int64_t global_batch_size)
      : StepPlan(config, samples_in(0), samples_in, global_batch_size) {}

  const Schedule& schedule() const { return schedule_; }
  int64_t total_steps() const { return schedule_.total_steps; }
  int64_t global_batch_size() const { return global_batch_size_; }
  int64_t micro_batch_size() const { return micro_batch_size_; }
  int64_t most_micro_batches() const { return ceil_div(positions(1).size(), micro_batch_size_); }
  int64_t samples_in_first_epoch() const { return epochs_.front().samples; }
  int64_t epochs_begun_at_end() const;
  double learning_rate(int64_t step) const { return schedule_.learning_rate(step); }

  // A step trains these positions of its epoch's order. An epoch's last step may be short.
  int64_t epoch_index(int64_t step) const { return epoch_of(step).index; }
  Range positions(int64_t step) const;
  double epochs_done(int64_t step) const;

  // Each is also due after the last step.
  bool logs_after(int64_t step) const { return due(step, logging_interval_); }
  bool evaluates_after(int64_t step) const { return due(step, evaluation_interval_); }
  bool saves_after(int64_t step) const { return saves_ && due(step, save_interval_); }

  bool saves_checkpoints() const { return saves_; }

  // An interval of one epoch is given as the number of steps in the first epoch.
  int64_t logging_interval() const { return in_steps(logging_interval_); }
  int64_t evaluation_interval() const { return in_steps(evaluation_interval_); }
  int64_t save_interval() const { return saves_ ? in_steps(save_interval_) : 0; }

 private:
  using Interval = std::optional<int64_t>;  // Absent for once an epoch.
  struct Epoch {
    int64_t index = 0;
    int64_t samples = 0;
    Range steps;
  };

  StepPlan(const Config& config, int64_t first_samples, SamplesInEpoch samples_in, int64_t global_batch_size);
  const Epoch& add_epoch() const;
  Epoch epoch_of(int64_t step) const;
  int64_t steps_in_epochs(double epochs) const;
  int64_t in_steps(Interval interval) const { return interval.value_or(epochs_.front().steps.size()); }
  bool due(int64_t step, Interval interval) const;

  int64_t global_batch_size_;
  int64_t micro_batch_size_;
  SamplesInEpoch samples_in_;          // Null if all epochs are like the first.
  mutable std::vector<Epoch> epochs_;  // The epochs whose length is known so far.
  Schedule schedule_;
  Interval logging_interval_;
  Interval evaluation_interval_;
  Interval save_interval_;
  bool saves_;
};

}  // namespace zrun
