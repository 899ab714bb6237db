#pragma once

#include "core/progress_display.h"
#include "runtime/config/config.h"

namespace zrun {

// Sends the newest trainer_state.json in output_dir to the config's trackers, and returns its path. Throws if
// a tracker is left without a part of it.
Path track(const Config& config, const Console& console);

}  // namespace zrun
