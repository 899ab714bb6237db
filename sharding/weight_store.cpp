#include "sharding/weight_store.h"

namespace zrun {

WeightStore::Buffers::Buffers(Arena& arena, const Sharding& sharding) : kept(sharding.layout->unit_count()) {
  std::array<std::vector<std::vector<BufferSize>>, slot_count> in_slots;
  in_slots.fill(std::vector<std::vector<BufferSize>>(kept.size()));
  for (int unit = 0; unit < std::ssize(kept); ++unit) {
    for (size_t segment = 0; segment < sharding.segment_count(unit); ++segment) {
      const DType type = sharding.weight_type(unit, segment);
      const Partition partition = sharding.partition(unit, segment);
      kept[unit].push_back(
          arena.take(MemoryUse::weights, type,
                     sharding.shards_weights() ? partition.share() : partition.padded_elements(),
                     sharding.is_offloaded(segment) ? MemoryPlace::pinned : MemoryPlace::device));
      in_slots.at(sharding.slot_of(unit))[unit].push_back(
          {type, sharding.uses_slot(segment) ? partition.padded_elements() : 0});
    }
  }
  wholes = kept;
  for (size_t slot = 0; slot < slot_count; ++slot) {
    const auto taken = arena.take_overlaid(MemoryUse::buffers, in_slots.at(slot));
    for (size_t unit = 0; unit < taken.size(); ++unit) {
      for (size_t segment = 0; segment < taken[unit].size(); ++segment) {
        if (sharding.uses_slot(segment)) wholes[unit][segment] = taken[unit][segment];
      }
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
  return buffers_.kept[unit][segment].slice(sharding_.shards_weights() ? Range{0, range.size()} : range);
}

void WeightStore::publish(int unit, size_t segment) {
  if (sharding_.uses_slot(segment)) {
    const size_t slot = sharding_.slot_of(unit);
    if (occupants_.at(slot) == unit) is_current_.at(slot)[segment] = false;
  } else if (sharding_.gathers(segment)) {
    gather(unit, segment);
  }
}

UnitWeights WeightStore::borrow(int unit, std::optional<int> next) {
  fetch(unit);
  // Queued before this unit's compute, so that the two overlap.
  if (next && sharding_.slot_of(*next) != sharding_.slot_of(unit)) fetch(*next);
  streams_.compute->wait(*gathered_[unit]);
  return buffers_.wholes[unit];
}

// A segment that is still in its slot, as between the forward and the backward pass, is not gathered again.
void WeightStore::fetch(int unit) {
  const size_t slot = sharding_.slot_of(unit);
  std::vector<bool>& is_current = is_current_.at(slot);
  if (std::exchange(occupants_.at(slot), unit) != unit) {
    is_current.assign(sharding_.segment_count(unit), false);
  }
  for (size_t segment = 0; segment < is_current.size(); ++segment) {
    if (!is_current[segment] && sharding_.uses_slot(segment)) gather(unit, segment);
    is_current[segment] = true;
  }
}

void WeightStore::gather(int unit, size_t segment) {
  const Tensor& whole = buffers_.wholes[unit][segment];
  if (whole.elements() == 0) return;
  const Tensor& kept = buffers_.kept[unit][segment];
  const Tensor own_part = sharding_.gathers(segment)
                              ? whole.slice(sharding_.partition(unit, segment).padded_share(sharding_.rank))
                              : whole;
  const bool is_offloaded = sharding_.is_offloaded(segment);
  Stream& stream = *streams_.communication;
  streams_.order_after_compute(stream);
  streams_.traced({Lane::communication, "gather unit", unit}, [&] {
    // On this stream, the copy cannot overtake an earlier gather into the same slot.
    if (is_offloaded) stream.run(op::Copy{kept, own_part});
    if (!sharding_.gathers(segment)) return;
    streams_.communicator.all_gather(stream, sharding_.shards_weights() && !is_offloaded ? kept : own_part,
                                     whole);
  });
  stream.record(*gathered_[unit]);
}

}  // namespace zrun
