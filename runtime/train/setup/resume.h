#pragma once

#include "comm/job_control.h"
#include "core/feedback.h"
#include "runtime/train/setup/output_claim.h"
#include "runtime/train/setup/run_setup.h"

namespace zrun {

enum class HubCheckpoints { considered, of_another_run };

// Collective. Finds and verifies the checkpoint to resume from, if any, and sets no other member. A
// checkpoint in hub_model_id is not downloaded yet, because it may turn out to belong to another run.
WeightSource choose_checkpoint(const Config& config, HubCheckpoints own_repository, CheckpointStore& store,
                               OutputClaim& claim, JobControl& job, Feedback& feedback);

// Collective. Downloads the checkpoint that `setup` awaits, if any, or throws AnotherRunOnHub.
void fetch_awaited_checkpoint(RunSetup& setup, OutputClaim& claim, JobControl& job, Feedback& feedback);

}  // namespace zrun
