#pragma once

#include "checkpoint/output_folder.h"
#include "comm/job_control.h"

namespace zrun {

// Collective. Tries on one small file what a save does: all ranks write their own bytes of it at once, and
// its folder is then renamed. Throws a SharedError with the way out if that does not work in `folder`.
void check_shared_folder(OutputFolder& folder, FileSystem& files, JobControl& job);

}  // namespace zrun
