#pragma once

#include "compute/arena.h"
#include "core/feedback.h"
#include "runtime/train/reporting/training_log.h"
#include "runtime/train/setup/run_setup.h"

namespace zrun {

// Prints the run's header, its progress and its summary.
class Reporter {
 public:
  Reporter(Feedback& feedback, const RunSetup& setup) : feedback_(feedback), setup_(setup) {}

  void describe_run(const Device& device, const Sharding& sharding, const MemoryPlan& memory) const;
  // `logged_loss` is the mean since the last entry of the log, if this step ends one.
  void step_done(const StepRecord& record, std::optional<double> logged_loss);
  void run_done(const TrainingLog& log) const;

 private:
  template <class... Args>
  void print(fmt::format_string<Args...> format, Args&&... args) const {
    feedback_.notify(fmt::format(format, std::forward<Args>(args)...));
  }

  Feedback& feedback_;
  const RunSetup& setup_;
  // Exponentially decaying sums, so that the rate follows the last few dozen steps.
  double recent_steps_ = 0;
  double recent_tokens_ = 0;
  double recent_seconds_ = 0;
  int64_t all_tokens_ = 0;
  double all_seconds_ = 0;
};

}  // namespace zrun
