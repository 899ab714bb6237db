#pragma once

#include <optional>

#include "core/numbers.h"

namespace zrun {

// As in transformers, `constant` has no warm-up.
enum class ScheduleKind { cosine, linear, constant, constant_with_warmup };

// What DeepSpeed's schedulers have beyond a Schedule, under their names and with their defaults.
struct DeepSpeedSchedule {
  bool warms_up_linearly = false;  // Else logarithmically.
  double warmup_min_lr = 0;        // Not for cosine, which has the two ratios.
  double warmup_min_ratio = 0;
  double cos_min_ratio = 1e-4;
  std::optional<int64_t> total_num_steps;  // Where the decay ends, if not with the run.
};

// Returns WarmupLR, WarmupDecayLR or WarmupCosineLR.
std::string_view deepspeed_schedule_name(ScheduleKind kind);

struct Schedule {
  ScheduleKind kind = ScheduleKind::cosine;
  double peak_learning_rate = 0;
  int64_t warmup_steps = 0;
  int64_t total_steps = 1;
  // Replaces the formulas of transformers with DeepSpeed's. Needs 2 warm-up steps or more.
  std::optional<DeepSpeedSchedule> deepspeed;

  // Steps count from 1. With a warm-up, the first step's learning rate is 0, or DeepSpeed's minimum.
  double learning_rate(int64_t step) const;
};

// As in axolotl: the default is 3% of the run but at most 100 steps, and a warm-up of 1 step becomes 2.
int64_t choose_warmup_steps(std::optional<int64_t> steps, std::optional<double> ratio, int64_t total_steps);

}  // namespace zrun
