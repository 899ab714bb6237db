#pragma once

#include "comm/communicator.h"
#include "comm/hosts.h"

// All-gathers that know which ranks share a host. Both are collective over the whole job, and work in place.
namespace zrun {

// Each rank has filled its own one of the equal parts of `whole`. The parts travel in a ring of hosts, so
// each enters a host once, and are then spread within it. NCCL does this by itself; MPI and Gloo need it.
void gather_across_hosts(Communicator& communicator, Stream& stream, const Hosts& hosts, const Tensor& whole);

// The rank's part of a vector that is sharded over its host alone.
Range part_within_host(const Hosts& hosts, int rank, int64_t elements);

// Each rank has filled its part_within_host() of `whole`. Nothing leaves a host.
void gather_within_host(Communicator& communicator, Stream& stream, const Hosts& hosts, const Tensor& whole);

}  // namespace zrun
