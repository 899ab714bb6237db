#pragma once

#include "comm/communicator.h"
#include "compute/check/bench.h"
#include "compute/check/rates.h"

// Both are collective.
namespace zrun {

// The names of the collectives that gave a wrong result on this rank, with `share` elements for each rank.
std::string failed_collectives(Communicator& communicator, check::Bench& bench, int64_t share);

// The bytes a second that a rank sends ("bus bandwidth"), when the whole buffer has about `bytes`.
std::vector<check::Rate> measure_collectives(Communicator& communicator, check::Bench& bench, int64_t bytes);

}  // namespace zrun
