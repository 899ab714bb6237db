#pragma once

#include "compute/element_math.h"
#include "sharding/sharding.h"

namespace zrun {

// Some consecutive elements of one parameter, with everything that this rank keeps for them.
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
  double weight_decay = 0;   // Of matrices only: not of norm weights or biases.
  double max_grad_norm = 1;  // 0 for no clipping.
  uint64_t seed = 0;
};

struct Update {
  int64_t number = 1;  // From 1, not counting skipped steps.
  double learning_rate = 0;
  double gradient_norm = 0;
};

op::AdamW adamw_operation(const StateSlice& slice, const Parameter& parameter, const AdamWSettings& settings,
                          const Update& update);

}  // namespace zrun
