#pragma once

#include "checkpoint/saved_state.h"
#include "comm/communicator.h"
#include "core/progress_display.h"
#include "runtime/inputs/weight_source.h"
#include "runtime/saving/output_claim.h"

namespace zrun {

// Collective. Sets only the checkpoint that the run continues from, if any. Whatever is read from it can be
// trusted.
WeightSource choose_checkpoint(const Config& config, OutputClaim& claim, Communicator& communicator,
                               ProgressDisplay& display);

}  // namespace zrun
