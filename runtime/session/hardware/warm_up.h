#pragma once

#include "comm/communicator.h"
#include "compute/check/bench.h"
#include "sharding/traffic.h"

namespace zrun {

// The device memory that checking the call takes.
int64_t warm_up_bytes(CollectiveCall call, const Hosts& hosts);

// Collective. Makes the call at its full size, and checks every element on the device. Returns what was wrong
// on this rank, or nothing.
//
// NCCL picks an algorithm by the size of a call, and connects the ranks for each at its first use. So only
// the run's own sizes test the right algorithms, and make NCCL allocate all of its buffers.
std::string warm_up(Communicator& communicator, check::Bench& bench, CollectiveCall call,
                    const Hosts& hosts = {});

}  // namespace zrun
