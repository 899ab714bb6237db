#pragma once

#include "runtime/session/planning/run_shape.h"
#include "sharding/traffic.h"

namespace zrun {

// Of one rank, as it sustains them.
struct Rates {
  double flops = 0;
  std::optional<double> link_bytes;  // Each way. Absent if traffic is taken to be free.
};

// A step on rows of full length, from arithmetic alone.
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
