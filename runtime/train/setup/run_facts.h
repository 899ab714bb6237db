#pragma once

#include "runtime/train/setup/run_setup.h"

// The settings that decide what a run computes, as named texts: for checkpoints to record, and for ranks to
// compare.
namespace zrun {

proto::RunFacts describe_run(const RunSetup& setup);

// What makes the checkpoint one of another run, as a list. Empty if nothing does.
std::string differences_from_run(const RunSetup& setup, const proto::Manifest& saved);

// Throws if the run would give the checkpoint's numbers another meaning, or if it resumes automatically and
// is not the checkpoint's run. Warns of each other change that alters the result. Returns whether any
// setting has changed that could keep a run from diverging.
bool compare_with_checkpoint(const RunSetup& setup, const SavedState& checkpoint, Feedback& feedback);

// Collective. Ranks that differ would hang, or train their shards differently.
void require_ranks_to_agree(const RunSetup& setup, Communicator& communicator);

}  // namespace zrun
