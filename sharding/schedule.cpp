#include "sharding/schedule.h"

#include <cmath>
#include <numbers>

namespace zrun {

// The order of operations is that of transformers, so that logged rates agree to the last bit.
double Schedule::rate(int64_t step) const {
  if (kind == ScheduleKind::constant) return peak_rate;
  const int64_t done = step - 1;
  if (done < warmup_steps) return peak_rate * (static_cast<double>(done) / static_cast<double>(warmup_steps));
  if (kind == ScheduleKind::constant_with_warmup) return peak_rate;

  const auto decay_steps = static_cast<double>(std::max<int64_t>(total_steps - warmup_steps, 1));
  if (kind == ScheduleKind::linear) {
    return peak_rate * (static_cast<double>(total_steps - done) / decay_steps);
  }
  const double progress = static_cast<double>(done - warmup_steps) / decay_steps;
  return peak_rate * (0.5 * (1 + std::cos(std::numbers::pi * progress)));
}

int64_t choose_warmup_steps(std::optional<int64_t> steps, std::optional<double> ratio, int64_t total_steps) {
  const auto share = [&](double fraction) {
    return static_cast<int64_t>(fraction * static_cast<double>(total_steps));
  };
  const int64_t chosen = steps.value_or(ratio ? share(*ratio) : std::min<int64_t>(share(0.03), 100));
  return chosen == 1 ? 2 : chosen;
}

}  // namespace zrun
