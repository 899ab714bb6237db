#pragma once

#include <memory>

#include "comm/communicator.h"

namespace zrun {

// This process's rank according to its launcher's environment variables; 0 without a launcher.
int launcher_rank();

// Joins the job that the launcher started. Without one this is the only rank, and MPI is not started.
std::unique_ptr<Communicator> join_job();

}  // namespace zrun
