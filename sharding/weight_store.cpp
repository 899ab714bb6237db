#include "sharding/weight_store.h"

namespace zrun {

WeightStore::Buffers::Buffers(Arena& arena, const Sharding& sharding)
    : shards(sharding.layout->unit_count()), wholes(shards.size()) {
  std::array<std::vector<std::vector<BufferSize>>, slot_count> in_slots;
  in_slots.fill(std::vector<std::vector<BufferSize>>(wholes.size()));
  for (int unit = 0; unit < std::ssize(wholes); ++unit) {
    for (size_t segment = 0; segment < sharding.segment_count(unit); ++segment) {
      const DType type = sharding.weight_type(unit, segment);
      const Partition partition = sharding.partition(unit, segment);
      if (sharding.shards_weights()) {
        shards[unit].push_back(arena.take(MemoryUse::weights, type, partition.share()));
        in_slots.at(sharding.slot_of(unit))[unit].push_back({type, partition.padded_elements()});
      } else {
        wholes[unit].push_back(arena.take(MemoryUse::weights, type, partition.padded_elements()));
      }
    }
  }
  for (size_t slot = 0; slot < slot_count && sharding.shards_weights(); ++slot) {
    const auto taken = arena.take_overlaid(MemoryUse::buffers, in_slots.at(slot));
    for (int unit = 0; unit < std::ssize(wholes); ++unit) {
      if (sharding.slot_of(unit) == slot) wholes[unit] = taken[unit];
    }
  }
}

WeightStore::WeightStore(const Sharding& sharding, Streams& streams, Buffers buffers)
    : sharding_(sharding),
      streams_(streams),
      buffers_(std::move(buffers)),
      gathered_(streams.make_events(buffers_.wholes.size())) {}

Tensor WeightStore::held(int unit, size_t segment) const {
  const Range range = sharding_.held(unit, segment);
  return sharding_.shards_weights() ? buffers_.shards[unit][segment].slice({0, range.size()})
                                    : buffers_.wholes[unit][segment].slice(range);
}

void WeightStore::publish(int unit, size_t segment) {
  if (sharding_.shards_weights()) {
    const size_t slot = sharding_.slot_of(unit);
    if (occupants_.at(slot) == unit) is_current_.at(slot)[segment] = false;
  } else if (sharding_.shards_state()) {
    gather(unit, segment);
  }
}

UnitWeights WeightStore::borrow(int unit, std::optional<int> next) {
  if (sharding_.shards_weights()) {
    fetch(unit);
    // Queued before this unit's compute, so that the two overlap.
    if (next && sharding_.slot_of(*next) != sharding_.slot_of(unit)) fetch(*next);
  }
  streams_.compute->wait(*gathered_[unit]);
  return buffers_.wholes[unit];
}

// A segment that is still in its slot, as between the forward and the backward pass, is not gathered again.
void WeightStore::fetch(int unit) {
  const size_t slot = sharding_.slot_of(unit);
  std::vector<bool>& is_current = is_current_.at(slot);
  if (std::exchange(occupants_.at(slot), unit) != unit)
    is_current.assign(sharding_.segment_count(unit), false);
  for (size_t segment = 0; segment < is_current.size(); ++segment) {
    if (!is_current[segment]) gather(unit, segment);
    is_current[segment] = true;
  }
}

void WeightStore::gather(int unit, size_t segment) {
  const Tensor& whole = buffers_.wholes[unit][segment];
  if (whole.elements() == 0) return;
  const Tensor shard = sharding_.shards_weights()
                           ? buffers_.shards[unit][segment]
                           : whole.slice(sharding_.partition(unit, segment).padded_share(sharding_.rank));
  streams_.order_after_compute(*streams_.communication);
  streams_.traced({Lane::communication, "gather unit", unit},
                  [&] { streams_.communicator.all_gather(*streams_.communication, shard, whole); });
  streams_.communication->record(*gathered_[unit]);
}

}  // namespace zrun
