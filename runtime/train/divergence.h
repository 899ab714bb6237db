#pragma once

#include "runtime/session/replica.h"
#include "runtime/train/setup/run_setup.h"

// When a run has diverged, and so must not end with a model. Each function gives the cause and the way out,
// or nothing. All ranks get the same answer.
namespace zrun {

// From the steps so far, which a checkpoint records.
std::string divergence_in_steps(const RunSetup& setup, const proto::Progress& progress);

// Collective. No step follows the last update to show what it has done, so this looks at the weights.
std::string divergence_in_weights(const RunSetup& setup, Replica& replica, Communicator& communicator);

}  // namespace zrun
