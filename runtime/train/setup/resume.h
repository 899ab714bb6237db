#pragma once

#include "checkpoint/saved_state.h"
#include "comm/communicator.h"
#include "core/feedback.h"
#include "runtime/session/checkpoints/output_claim.h"
#include "runtime/train/setup/run_setup.h"

namespace zrun {

enum class HubCheckpoints { considered, of_another_run };

// Collective. Sets only the checkpoint that the run continues from, if any. Whatever is read from it can be
// trusted. One in hub_model_id is only awaited, because it may turn out to be of another run.
WeightSource choose_checkpoint(const Config& config, HubCheckpoints own_repository, OutputClaim& claim,
                               Communicator& communicator, Feedback& feedback);

// Collective. Downloads the checkpoint that `setup` awaits, if any, or throws AnotherRunOnHub.
void fetch_awaited_checkpoint(RunSetup& setup, OutputClaim& claim, Communicator& communicator,
                              Feedback& feedback);

}  // namespace zrun
