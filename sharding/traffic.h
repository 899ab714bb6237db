#pragma once

#include <set>
#include <span>

#include "sharding/sharding.h"

namespace zrun {

// The bytes that the busiest rank sends in each step after the first, assuming ring collectives.
struct Traffic {
  int64_t gradient_bytes = 0;
  int64_t weight_bytes = 0;

  int64_t total_bytes() const { return gradient_bytes + weight_bytes; }
};

Traffic step_traffic(const Sharding& sharding, std::span<const int> borrow_order);

struct CollectiveCall {
  enum class Kind { all_reduce, reduce_scatter, all_gather, all_to_all };

  Kind kind = Kind::all_reduce;
  int64_t bytes = 0;  // Of one rank's part; of the whole vector for an all-reduce.

  auto operator<=>(const CollectiveCall&) const = default;
};

// Every kind and size of collective that an engine uses. It is the same on all ranks.
std::set<CollectiveCall> collective_calls(const Sharding& sharding);

}  // namespace zrun
