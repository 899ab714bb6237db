#pragma once

#include "comm/communicator.h"
#include "core/text.h"

namespace zrun {

// Collective. Reports on the machine, and checks and times what a run would use: a job's own ranks, or else
// every GPU, or else the CPU. Rank 0 alone prints. Throws a SharedError if a check fails.
void doctor(Communicator& job, bool quick, const PrintLine& print);

}  // namespace zrun
