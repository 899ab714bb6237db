#pragma once

#include "cli/zckpt/report.h"

namespace zrun::tools {

// Passes if both hold the same step, weights and moments, however they are stored. A NaN equals a NaN.
Report compare(FileSystem& files, const Path& first_folder, const Path& second_folder,
               const Observer& observer);

}  // namespace zrun::tools
