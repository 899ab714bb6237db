#pragma once

#include <optional>

#include "core/numbers.h"

namespace zrun {

// As in transformers, `constant` has no warm-up.
enum class ScheduleKind {
  cosine,
  linear,
  constant,
  constant_with_warmup,
  cosine_with_min_lr,
  warmup_stable_decay
};

enum class Ramp { linear, cosine, one_minus_sqrt };

// The options of the cosine and warm-up-stable-decay schedules, with the defaults of transformers.
struct ScheduleShape {
  double min_ratio = 0;  // The lowest learning rate, as a fraction of the peak.
  double cycles = 0.5;
  std::optional<double> cosine_share;  // The fraction of the run after which a cosine stays at its minimum.
  // The rest is only for warm-up-stable-decay.
  Ramp warmup = Ramp::linear;
  Ramp decay = Ramp::cosine;
  int64_t decay_steps = 0;
  std::optional<int64_t> stable_steps;  // By default, the decay ends with the run.
};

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
  ScheduleShape shape;

  // Steps count from 1. A warm-up starts at 0, or at the minimum of DeepSpeed or of warm-up-stable-decay.
  double learning_rate(int64_t step) const;
};

// As in axolotl: the default is 3% of the run but at most 100 steps, and a warm-up of 1 step becomes 2.
int64_t choose_warmup_steps(std::optional<int64_t> steps, std::optional<double> ratio, int64_t total_steps);

}  // namespace zrun
