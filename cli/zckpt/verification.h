#pragma once

#include "cli/zckpt/report.h"

namespace zrun::tools {

// Reads every byte, on up to `cores` threads, and names each damaged file.
Report verify(FileSystem& files, const Path& folder, int cores, const Observer& observer);

}  // namespace zrun::tools
