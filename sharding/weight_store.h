#pragma once

#include <optional>
#include <set>

#include "sharding/sharding.h"
#include "sharding/streams.h"

namespace zrun {

// A unit's weights: a full-size vector for each of its segments.
using UnitWeights = std::span<const Tensor>;

// Lends out the weights of whole units. Stages 1 and 2 all-gather a unit once after each update. Stage 3
// keeps only shards, and gathers a unit into a slot shortly before each use. Offloaded segments pass through
// the slots in every stage. CPU ranks that share memory have one copy in stages 1 and 2, and gather nothing.
class WeightStore {
 public:
  // Both are indexed by unit and then by segment.
  struct Buffers {
    Buffers(Arena& arena, const Sharding& sharding);
    std::vector<std::vector<Tensor>> kept;  // The memory of held(). Without a slot, it is the whole segment.
    std::vector<std::vector<Tensor>> wholes;  // The units of a slot share this memory.
    std::vector<std::vector<Tensor>>
        host_copies;  // With hybrid sharding, this rank's part of its host's copy.
  };

  WeightStore(const Sharding& sharding, Streams& streams, Buffers buffers);

  // The weights of Sharding::held(unit, segment).
  Tensor held(int unit, size_t segment = trained_segment) const;

  // Call this on every rank before held() changes. Compute then waits until no rank reads the old values.
  void reclaim();
  // Call this on every rank after work on `writer` has changed held(), so that the other ranks get the new
  // values.
  void publish(Stream& writer, int unit, size_t segment = trained_segment);

  // The result is valid on the compute stream until the next borrow. Also starts to prefetch `next`.
  UnitWeights borrow(int unit, std::optional<int> next);

 private:
  void fetch(int unit);
  void gather(int unit, size_t segment);
  void gather_from_owners(int unit, size_t segment);
  void gather_through_host_copy(int unit, size_t segment);

  const Sharding& sharding_;
  Streams& streams_;
  Buffers buffers_;
  std::vector<std::unique_ptr<Event>> written_;
  std::vector<std::unique_ptr<Event>> gathered_;
  std::set<std::pair<int, size_t>> current_host_copies_;  // Each is a unit and a segment.
  // For each slot, the unit in it and which of that unit's segments are up to date.
  std::array<std::optional<int>, slot_count> occupants_;
  std::array<std::vector<bool>, slot_count> is_current_;
};

}  // namespace zrun
