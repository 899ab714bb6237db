#pragma once

#include <set>
#include <span>

#include "sharding/sharding.h"

namespace zrun {

struct Traffic {
  int64_t gradient_bytes = 0;
  int64_t weight_bytes = 0;

  int64_t total_bytes() const { return gradient_bytes + weight_bytes; }
};

// What is sent in each step after the first. The back end's own collectives are assumed to be rings.
struct StepTraffic {
  Traffic rank;  // By the busiest rank, to any other.
  Traffic host;  // By the busiest host, over the network.
  Traffic link;  // A rank's share of that, on the host where the share is largest.
  // How many times longer the gradients take than their bytes suggest, because a pipeline has to fill.
  double pipeline_factor = 1;
};

StepTraffic step_traffic(const Sharding& sharding, std::span<const int> borrow_order);

// An upper bound on a rank's sends and receives in the ordered reduction of a round.
int64_t reduction_calls(const Sharding& sharding);

struct CollectiveCall {
  enum class Kind { all_reduce, reduce_scatter, all_gather, all_to_all, host_chain, gather_within_host };

  Kind kind = Kind::all_reduce;
  int64_t bytes = 0;  // Of one rank's part; of the whole vector for an all-reduce and the last two kinds.

  auto operator<=>(const CollectiveCall&) const = default;
};

// Every kind and size of collective that an engine uses. It is the same on all ranks.
std::set<CollectiveCall> collective_calls(const Sharding& sharding);

}  // namespace zrun
