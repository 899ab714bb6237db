#pragma once

#include "runtime/session/planning/run_shape.h"
#include "sharding/traffic.h"

namespace zrun {

// What one rank sustains per second.
struct Rates {
  double flops = 0;
  std::optional<double> link_bytes;  // In each direction. Absent if traffic counts as free.
};

// The computed, not measured, time of a step whose samples all have sequence_len tokens.
struct Estimate {
  int ranks = 1;
  double compute_s = 0;
  double traffic_s = 0;
  double step_s = 0;
  double tokens_per_second = 0;
};

Traffic traffic_of(const RunShape& shape);
Estimate estimate_step(const RunShape& shape, const Rates& rates);

}  // namespace zrun
