#pragma once

#include "runtime/train/setup/run_setup.h"

// Records the settings that determine a run's result, and compares them with a checkpoint and among the
// ranks. Each key's rule is in runtime/config/config_keys.cpp.
namespace zrun {

proto::RunFacts describe_run(const RunSetup& setup);

// Lists the settings that make the checkpoint part of another run. Empty if it belongs to this run.
std::string differences_from_run(const RunSetup& setup, const proto::Manifest& saved);

// Throws if the checkpoint does not fit this model, or if the resume is automatic and the checkpoint belongs
// to another run. Warns about other changes that affect the result. Returns whether any changed setting could
// keep a run from diverging again.
bool compare_with_checkpoint(const RunSetup& setup, const SavedState& checkpoint, Feedback& feedback);

// All ranks must call this. Ranks with different settings would hang, or train their shards differently.
void require_ranks_to_agree(const RunSetup& setup, JobControl& job);

}  // namespace zrun
