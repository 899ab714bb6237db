#pragma once

#include "comm/job_control.h"
#include "core/text.h"

namespace zrun {

// `zrun doctor`. Describes the machine, then checks and times the job's ranks. With a single rank it uses
// every GPU, or the CPU if there is none. All ranks must call it, and rank 0 prints. Throws a SharedError if
// a check fails.
void doctor(JobControl& job, bool quick, const PrintLine& print);

}  // namespace zrun
