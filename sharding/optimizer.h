#pragma once

#include <zrun/adamw.h>

#include <limits>

#include "compute/element_math.h"
#include "sharding/sharding.h"

namespace zrun {

// Consecutive elements of one parameter, with everything that this rank keeps for them.
struct StateSlice {
  int parameter = 0;
  Range elements;  // Inside the parameter.
  Tensor weights;
  Tensor master;  // Absent unless fp32 state trains bf16 weights.
  Tensor exp_avg;
  Tensor exp_avg_sq;
  Tensor gradient;
};

struct AdamWSettings {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;   // For the parameters whose traits say that they decay.
  double max_grad_norm = 1;  // 0 for no clipping.

  std::vector<AdamW> by_parameter(const ModelLayout& layout, double learning_rate) const;
  double norm_limit() const {
    return max_grad_norm > 0 ? max_grad_norm : std::numeric_limits<double>::infinity();
  }
};

// A step that is skipped for a non-finite gradient counts in neither member.
struct UpdateCounts {
  int64_t updates = 0;
  std::vector<int64_t> missed;  // By parameter: the number of updates in which it had no gradient.
};

double clipping_factor(double gradient_norm, double norm_limit);

// `number` counts the parameter's own updates, from 1.
op::AdamW adamw_operation(const StateSlice& slice, const AdamW& settings, int64_t number, double clipping,
                          uint64_t rounding_key);

}  // namespace zrun
