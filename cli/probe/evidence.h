#pragma once

#include "runtime/train/setup/run_setup.h"

// Checks that updates really train, by reading a session's state back. Each function is collective.
namespace zrun {

struct UpdateEvidence {
  bool gradients_finite = true;
  bool moments_finite = true;
  int64_t tensors_with_gradient = 0;
};

UpdateEvidence examine_update(const Engine& engine, JobControl& job);

// Since the run's first weights, which it reads or draws again, so that it needs no copy of them.
struct WeightChange {
  double largest = 0;
  double mean = 0;
  bool finite = true;
};

WeightChange measure_weight_change(const Engine& engine, const RunSetup& setup, Device& device,
                                   JobControl& job);

}  // namespace zrun
