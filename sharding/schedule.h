#pragma once

#include <optional>

#include "core/numbers.h"

namespace zrun {

// As in transformers, `constant` has no warm-up.
enum class ScheduleKind { cosine, linear, constant, constant_with_warmup };

struct Schedule {
  ScheduleKind kind = ScheduleKind::cosine;
  double peak_rate = 0;
  int64_t warmup_steps = 0;
  int64_t total_steps = 1;

  // Steps count from 1. With a warm-up, the first has rate 0.
  double rate(int64_t step) const;
};

// axolotl's rule.
int64_t choose_warmup_steps(std::optional<int64_t> steps, std::optional<double> ratio, int64_t total_steps);

}  // namespace zrun
