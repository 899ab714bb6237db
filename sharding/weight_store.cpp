#include "sharding/weight_store.h"

namespace zrun {

WeightStore::Buffers::Buffers(Arena& arena, const Sharding& sharding)
    : kept(sharding.take_units(arena, MemoryUse::weights, sharding.options.weight_type,
                               sharding.shards_weights())) {
  if (sharding.shards_weights()) slots = sharding.take_slots(arena, sharding.options.weight_type);
}

WeightStore::WeightStore(const Sharding& sharding, Streams& streams, Buffers buffers)
    : sharding_(sharding),
      streams_(streams),
      buffers_(std::move(buffers)),
      gathered_(streams.make_events(buffers_.kept.size())) {}

Tensor WeightStore::held(int unit) const {
  const Range range = sharding_.held(unit);
  return buffers_.kept[unit].slice(sharding_.shards_weights() ? Range{0, range.size()} : range);
}

void WeightStore::publish(int unit) {
  if (sharding_.shards_weights()) {
    occupants_.at(sharding_.slot_of(unit)).reset();
  } else if (sharding_.shards_state()) {
    const Tensor& whole = buffers_.kept[unit];
    gather(unit, whole.slice(sharding_.partition(unit).padded_share(sharding_.rank)), whole);
  }
}

Tensor WeightStore::borrow(int unit, std::optional<int> next) {
  if (sharding_.shards_weights()) {
    fetch(unit);
    // Asked for before this unit's compute is given, so that the two overlap.
    if (next && sharding_.slot_of(*next) != sharding_.slot_of(unit)) fetch(*next);
  }
  streams_.compute->wait(*gathered_[unit]);
  return sharding_.shards_weights() ? buffers_.slots.at(sharding_.slot_of(unit)) : buffers_.kept[unit];
}

// A unit that is still in its slot, as at the turn from forward to backward, is not fetched again.
void WeightStore::fetch(int unit) {
  if (std::exchange(occupants_.at(sharding_.slot_of(unit)), unit) == unit) return;
  const Tensor whole =
      buffers_.slots.at(sharding_.slot_of(unit)).slice({0, sharding_.partition(unit).padded_elements()});
  gather(unit, buffers_.kept[unit], whole);
}

void WeightStore::gather(int unit, const Tensor& shard, const Tensor& whole) {
  if (whole.elements() == 0) return;
  streams_.order_after_compute(*streams_.communication);
  streams_.traced({Lane::communication, "gather unit", unit},
                  [&] { streams_.communicator.all_gather(*streams_.communication, shard, whole); });
  streams_.communication->record(*gathered_[unit]);
}

}  // namespace zrun
