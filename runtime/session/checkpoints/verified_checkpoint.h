#pragma once

#include "checkpoint/output_folder.h"
#include "checkpoint/saved_state.h"
#include "comm/communicator.h"
#include "core/feedback.h"

// Finding and checking a checkpoint. Every call is collective.
namespace zrun {

// Throws a SharedError if there is damage at `refused` or a worse place, and warns of any other.
std::unique_ptr<SavedState> open_verified(const Path& folder, Verification::Scope scope,
                                          Damage::Place refused, Communicator& communicator,
                                          Feedback& feedback);

// The steps of the folder's checkpoints. It is rank 0's list, because another host's may be stale.
std::vector<int64_t> list_together(const OutputFolder& folder, Communicator& communicator);

// The newest checkpoint that `open` does not refuse as bad input, or null.
std::unique_ptr<SavedState> open_newest(const OutputFolder& folder, const std::vector<int64_t>& steps,
                                        const std::function<std::unique_ptr<SavedState>(const Path&)>& open,
                                        Feedback& feedback);

}  // namespace zrun
