#pragma once

#include "checkpoint/saved_state.h"
#include "comm/job_control.h"
#include "core/feedback.h"

namespace zrun {

// Collective. Opens a checkpoint, and has each rank verify its share. Damage at `refused` or a worse place is
// a SharedError, and any other damage is a warning.
std::unique_ptr<SavedState> open_verified(const Path& folder, Verification::Scope scope,
                                          Damage::Place refused, JobControl& job, Feedback& feedback);

}  // namespace zrun
