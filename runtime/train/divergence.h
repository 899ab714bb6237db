#pragma once

#include "runtime/session/session.h"
#include "runtime/train/setup/run_setup.h"

// A run that has diverged must not write a model. Each function returns the cause and the way out, or an
// empty string. All ranks get the same answer.
namespace zrun {

// From the steps so far, which a checkpoint records.
std::string divergence_in_steps(const RunSetup& setup, const proto::Progress& progress);

// Collective. No step follows the last update to show what it has done, so this looks at the weights.
std::string divergence_in_weights(const Batches& batches, Session& session);

}  // namespace zrun
