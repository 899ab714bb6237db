#pragma once

#include "runtime/inputs/run_setup.h"

// The settings that decide what a run computes, as named texts: for checkpoints to record, and for ranks to
// compare.
namespace zrun {

proto::RunFacts describe_run(const RunSetup& setup);

// Throws if the checkpoint is of another model, and warns of each other change that alters the result.
void compare_with_checkpoint(const RunSetup& setup, const proto::Manifest& saved, ProgressDisplay& display);

// Collective. Ranks that differ would hang, or train their shards differently.
void require_ranks_to_agree(const RunSetup& setup, Communicator& communicator);

}  // namespace zrun
