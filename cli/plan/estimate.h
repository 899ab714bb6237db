#pragma once

#include "runtime/session/planning/run_shape.h"
#include "sharding/traffic.h"

namespace zrun {

// What one rank sustains per second.
struct Rates {
  double flops = 0;
  // Over the network, and to the other ranks of its host, in each direction. Absent if it counts as free.
  std::optional<double> link_bytes;
  std::optional<double> host_link_bytes;
};

// The computed, not measured, time of a step whose samples all have sequence_len tokens.
struct Estimate {
  int ranks = 1;
  double compute_s = 0;
  double traffic_s = 0;
  double step_s = 0;
  double tokens_per_second = 0;
};

StepTraffic traffic_of(const RunShape& shape);
Estimate estimate_step(const RunShape& shape, const Rates& rates);

}  // namespace zrun
