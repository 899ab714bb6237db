#pragma once

#include "comm/job_control.h"
#include "compute/device.h"

namespace zrun {

// Collective. Host memory that every rank maps, and that lasts until the last of them lets go of it. Null on
// all ranks if any cannot have it, as on different machines or under a limit.
//
// It is a System V segment. MPI's shared windows are files in /dev/shm, which Docker limits to 64 MB, and
// freeing one waits for all ranks, even a dead one.
DeviceMemory share_memory(JobControl& job, int64_t bytes);

}  // namespace zrun
