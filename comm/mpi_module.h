#pragma once

#include "comm/mpi_communicator.h"

// All that calls MPI is a module, so that a process which no MPI launcher started needs no MPI, and one that
// has an MPI gets no second. The caller owns the result.
extern "C" zrun::Communicator* zrun_make_mpi_communicator(const zrun::FailureSource& failure);
