#pragma once

#include "comm/communicator.h"
#include "compute/check/bench.h"
#include "compute/check/rates.h"

// All ranks must call these functions together.
namespace zrun {

// Runs each collective with `share` elements per rank, and returns the names of those that were wrong on this
// rank.
std::string failed_collectives(Communicator& communicator, check::Bench& bench, int64_t share);

// Measures the bus bandwidth, the bytes per second that one rank sends, with a buffer of about `bytes`.
std::vector<check::Rate> measure_collectives(Communicator& communicator, check::Bench& bench, int64_t bytes);

}  // namespace zrun
