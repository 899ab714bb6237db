#pragma once

#include "cli/zckpt/report.h"

namespace zrun::tools {

// Describes a checkpoint without reading its values.
Report inspect(FileSystem& files, const Path& folder);

}  // namespace zrun::tools
