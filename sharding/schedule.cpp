#include "sharding/schedule.h"

#include <cmath>
#include <numbers>

namespace zrun {
namespace {

// DeepSpeed advances its scheduler after each step, from iteration -1, so its learning rates lag those of
// transformers by a step. The order of operations is DeepSpeed's, so that the two agree to the last bit.
double deepspeed_rate(const Schedule& schedule, const DeepSpeedSchedule& own, int64_t step) {
  const bool is_cosine = schedule.kind == ScheduleKind::cosine;
  if (step <= 1) return is_cosine ? 0 : own.warmup_min_lr;
  const auto iteration = static_cast<double>(step - 2);
  const auto warmup = static_cast<double>(schedule.warmup_steps);
  const auto total = static_cast<double>(own.total_num_steps.value_or(schedule.total_steps));
  const double decay_steps = std::max(total - warmup, 1.0);
  const auto from = [](double low, double high, double share) { return low + ((high - low) * share); };

  if (iteration < warmup) {
    const double share =
        own.warms_up_linearly ? iteration / warmup : 1 / std::log(warmup) * std::log(iteration + 1);
    return is_cosine ? schedule.peak_learning_rate * from(own.warmup_min_ratio, 1, share)
                     : from(own.warmup_min_lr, schedule.peak_learning_rate, share);
  }
  if (is_cosine) {
    const double progress = std::min((iteration - warmup + 1) / decay_steps, 1.0);
    return schedule.peak_learning_rate *
           from(own.cos_min_ratio, 1, (1 + std::cos(std::numbers::pi * progress)) / 2);
  }
  const double share =
      schedule.kind == ScheduleKind::linear ? std::max((total - iteration) / decay_steps, 0.0) : 1;
  return from(own.warmup_min_lr, schedule.peak_learning_rate, share);
}

}  // namespace

std::string_view deepspeed_schedule_name(ScheduleKind kind) {
  if (kind == ScheduleKind::cosine) return "WarmupCosineLR";
  return kind == ScheduleKind::linear ? "WarmupDecayLR" : "WarmupLR";
}

// The order of operations is that of transformers, so that logged values agree to the last bit.
double Schedule::learning_rate(int64_t step) const {
  if (deepspeed) return deepspeed_rate(*this, *deepspeed, step);
  if (kind == ScheduleKind::constant) return peak_learning_rate;
  const int64_t done = step - 1;
  if (done < warmup_steps)
    return peak_learning_rate * (static_cast<double>(done) / static_cast<double>(warmup_steps));
  if (kind == ScheduleKind::constant_with_warmup) return peak_learning_rate;

  const auto decay_steps = static_cast<double>(std::max<int64_t>(total_steps - warmup_steps, 1));
  if (kind == ScheduleKind::linear) {
    return peak_learning_rate * (static_cast<double>(total_steps - done) / decay_steps);
  }
  const double progress = static_cast<double>(done - warmup_steps) / decay_steps;
  return peak_learning_rate * (0.5 * (1 + std::cos(std::numbers::pi * progress)));
}

int64_t choose_warmup_steps(std::optional<int64_t> steps, std::optional<double> ratio, int64_t total_steps) {
  const auto share = [&](double fraction) {
    return static_cast<int64_t>(fraction * static_cast<double>(total_steps));
  };
  const int64_t chosen = steps.value_or(ratio ? share(*ratio) : std::min<int64_t>(share(0.03), 100));
  return chosen == 1 ? 2 : chosen;
}

}  // namespace zrun
