#pragma once

#include <functional>
#include <memory>

#include "comm/communicator.h"

namespace zrun {

// Loads MPI. If this build or this machine lacks it, returns advice for the user.
std::optional<std::string> why_mpi_is_unavailable();

// Returns the job's failure, or null. Any thread may call it.
using FailureSource = std::function<std::exception_ptr()>;

// All ranks of MPI_COMM_WORLD, on the CPU device. It initializes and finalizes MPI unless the program has
// initialized it. Once `failure` returns an error, every wait throws that error, and MPI is not finalized,
// because finalizing needs every rank.
std::unique_ptr<Communicator> make_mpi_communicator(const FailureSource& failure = {});

}  // namespace zrun

// The entry point of the module that holds all MPI calls. Because it is loaded on demand, a process without
// an MPI launcher needs no MPI, and a process that has an MPI gets no second one. The caller owns the result.
extern "C" zrun::Communicator* zrun_make_mpi_communicator(const zrun::FailureSource& failure);
