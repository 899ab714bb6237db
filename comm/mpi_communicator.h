#pragma once

#include <functional>
#include <memory>

#include "comm/communicator.h"

namespace zrun {

// Loads MPI. If this build or this machine lacks it, says what to do.
std::optional<std::string> obstacle_to_mpi();

// Why the job cannot go on, or null. For any thread.
using FailureSource = std::function<std::exception_ptr()>;

// All ranks of MPI_COMM_WORLD, for the CPU device. It starts and ends MPI unless the program has started it.
// Once `failure` has one, every wait throws it, and MPI is left as it is: ending it needs every rank.
std::unique_ptr<Communicator> make_mpi_communicator(const FailureSource& failure = {});

}  // namespace zrun
