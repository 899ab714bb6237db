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

double share_of(int64_t steps, int64_t all_steps) {
  return static_cast<double>(steps) / static_cast<double>(std::max<int64_t>(all_steps, 1));
}

double rising(Ramp ramp, double progress) {
  if (ramp == Ramp::linear) return progress;
  return ramp == Ramp::cosine ? 0.5 * (1 - std::cos(std::numbers::pi * progress))
                              : 1 - std::sqrt(1 - progress);
}

double falling(Ramp ramp, double progress, double cycles) {
  if (ramp == Ramp::linear) return 1 - progress;
  return ramp == Ramp::cosine ? 0.5 * (1 + std::cos(std::numbers::pi * cycles * 2 * progress))
                              : 1 - std::sqrt(progress);
}

double above_minimum(double factor, const ScheduleShape& shape) {
  return (factor * (1 - shape.min_ratio)) + shape.min_ratio;
}

double warmup_stable_decay_factor(const Schedule& schedule, int64_t done) {
  const ScheduleShape& shape = schedule.shape;
  if (done < schedule.warmup_steps) {
    return above_minimum(rising(shape.warmup, share_of(done, schedule.warmup_steps)), shape);
  }
  const int64_t decay_start = shape.stable_steps ? schedule.warmup_steps + *shape.stable_steps
                                                 : schedule.total_steps - shape.decay_steps;
  if (done < decay_start) return 1;
  if (done >= decay_start + shape.decay_steps) return shape.min_ratio;
  const double progress = share_of(done - decay_start, shape.decay_steps);
  return above_minimum(falling(shape.decay, progress, shape.cycles), shape);
}

double cosine_factor(const Schedule& schedule, int64_t done) {
  const ScheduleShape& shape = schedule.shape;
  const int64_t end =
      shape.cosine_share
          ? static_cast<int64_t>(static_cast<double>(schedule.total_steps) * *shape.cosine_share)
          : schedule.total_steps;
  const double progress = share_of(std::min(done, end) - schedule.warmup_steps, end - schedule.warmup_steps);
  return above_minimum(falling(Ramp::cosine, progress, shape.cycles), shape);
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
  if (kind == ScheduleKind::warmup_stable_decay) {
    return peak_learning_rate * warmup_stable_decay_factor(*this, done);
  }
  if (done < warmup_steps) return peak_learning_rate * share_of(done, warmup_steps);
  if (kind == ScheduleKind::constant_with_warmup) return peak_learning_rate;
  if (kind == ScheduleKind::linear) {
    return peak_learning_rate * share_of(total_steps - done, total_steps - warmup_steps);
  }
  return peak_learning_rate * cosine_factor(*this, done);
}

int64_t choose_warmup_steps(std::optional<int64_t> steps, std::optional<double> ratio, int64_t total_steps) {
  const auto share = [&](double fraction) {
    return static_cast<int64_t>(fraction * static_cast<double>(total_steps));
  };
  const int64_t chosen = steps.value_or(ratio ? share(*ratio) : std::min<int64_t>(share(0.03), 100));
  return chosen == 1 ? 2 : chosen;
}

}  // namespace zrun
