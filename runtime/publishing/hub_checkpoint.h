#pragma once

#include "core/file_system.h"
#include "core/progress_display.h"

namespace zrun {

inline bool is_on_hub(const Path& checkpoint) { return checkpoint.string().starts_with("hf://"); }

// Downloads the checkpoint that `address` names, or its repository's newest, resumably. Returns its folder,
// `output_dir`/checkpoint-STEP, which has that name only once it is whole.
Path fetch_checkpoint(const std::string& address, const Path& output_dir, ProgressDisplay& display);

}  // namespace zrun
