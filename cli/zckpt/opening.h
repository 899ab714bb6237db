#pragma once

#include "checkpoint/saved_state.h"
#include "cli/zckpt/report.h"

namespace zrun::tools {

// Throws unless `folder` looks like a checkpoint, saying what it is instead.
void require_checkpoint(FileSystem& files, const Path& folder);

// A checkpoint whose values can be trusted. Damage outside them is only a warning.
std::unique_ptr<SavedState> open_for_values(FileSystem& files, const Path& folder, const Observer& observer);

}  // namespace zrun::tools
