#pragma once

#include "checkpoint/saved_state.h"
#include "comm/communicator.h"
#include "core/progress_display.h"
#include "runtime/saving/output_claim.h"

namespace zrun {

// Collective. The checkpoint that the run continues from, or null. Whatever is read from it can be trusted.
std::unique_ptr<SavedState> choose_checkpoint(const Config& config, OutputClaim& claim,
                                              Communicator& communicator, ProgressDisplay& display);

}  // namespace zrun
