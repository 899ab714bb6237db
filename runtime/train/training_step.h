#pragma once

#include "runtime/session/replica.h"
#include "runtime/train/setup/batch.h"
#include "runtime/train/setup/run_setup.h"

namespace zrun {

// Gives a new replica the run's first weights and state. Not collective; Engine::publish_weights follows.
void fill_replica(Replica& replica, const RunSetup& setup);

struct StepGradients {
  PassResult result;
  TokenCounts tokens;

  double loss() const { return result.loss_sum() / static_cast<double>(tokens.targets); }
};

// Collective. Leaves the gradient of the batch's mean loss in the engine.
StepGradients compute_gradients(Replica& replica, const Batch& batch, uint64_t seed, int64_t step);

}  // namespace zrun
