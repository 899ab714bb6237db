#include "sharding/weight_store.h"

#include "sharding/host_gather.h"

namespace zrun {
namespace {

MemoryPlace place_of(const Sharding& sharding, size_t segment) {
  if (sharding.is_offloaded(segment)) return MemoryPlace::pinned;
  return sharding.shares_weights(segment) ? MemoryPlace::shared : MemoryPlace::device;
}

}  // namespace

WeightStore::Buffers::Buffers(Arena& arena, const Sharding& sharding)
    : kept(sharding.layout->unit_count()), host_copies(kept.size()) {
  // Every rank has room for the part that it would hold on the smallest host, so that one plan serves all.
  const int ranks_on_host = sharding.hosts().smallest();
  std::array<std::vector<std::vector<BufferSize>>, slot_count> in_slots;
  in_slots.fill(std::vector<std::vector<BufferSize>>(kept.size()));
  for (int unit = 0; unit < std::ssize(kept); ++unit) {
    for (size_t segment = 0; segment < sharding.segment_count(unit); ++segment) {
      const DType type = sharding.weight_type(unit, segment);
      const Partition partition = sharding.partition(unit, segment);
      kept[unit].push_back(
          arena.take(MemoryUse::weights, type,
                     sharding.shards_weights() ? partition.share() : partition.padded_elements(),
                     place_of(sharding, segment)));
      if (sharding.keeps_host_copy()) {
        host_copies[unit].push_back(arena.take(MemoryUse::weights, type,
                                               Partition{partition.elements, ranks_on_host}.share(),
                                               place_of(sharding, segment)));
      }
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
      written_(streams.make_events(buffers_.wholes.size())),
      gathered_(streams.make_events(buffers_.wholes.size())) {}

Tensor WeightStore::held(int unit, size_t segment) const {
  const Range range = sharding_.held(unit, segment);
  return buffers_.kept[unit][segment].slice(sharding_.shards_weights() ? Range{0, range.size()} : range);
}

void WeightStore::reclaim() {
  if (sharding_.shares_weights(trained_segment)) {
    streams_.order_after_compute(*streams_.communication);
    streams_.meet_other_ranks(0);
  }
  streams_.make_compute_wait_for_communication();  // A borrow may have left a gather under way.
}

void WeightStore::publish(Stream& writer, int unit, size_t segment) {
  writer.record(*written_[unit]);
  current_host_copies_.erase({unit, segment});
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
  streams_.compute->wait(*written_[unit]);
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
  if (buffers_.wholes[unit][segment].elements() == 0) return;
  Stream& stream = *streams_.communication;
  streams_.order_after_compute(stream);
  stream.wait(*written_[unit]);
  streams_.traced({Lane::communication, "gather unit", unit}, [&] {
    if (sharding_.shares_weights(segment)) {
      streams_.meet_other_ranks(buffers_.wholes[unit][segment].bytes());
    } else if (sharding_.keeps_host_copy()) {
      gather_through_host_copy(unit, segment);
    } else {
      gather_from_owners(unit, segment);
    }
  });
  stream.record(*gathered_[unit]);
}

// Copies run on the communication stream too, so that they cannot overtake an earlier gather into the same
// slot.
void WeightStore::gather_from_owners(int unit, size_t segment) {
  Stream& stream = *streams_.communication;
  const Tensor& whole = buffers_.wholes[unit][segment];
  const Tensor& kept = buffers_.kept[unit][segment];
  if (!sharding_.gathers(segment)) return stream.run(op::Copy{kept, whole});
  const Tensor own_part = whole.slice(sharding_.partition(unit, segment).padded_share(sharding_.rank));
  const bool is_in_place =
      !sharding_.shards_weights() || sharding_.is_offloaded(segment) || sharding_.gathers_across_hosts();
  if (is_in_place && sharding_.shards_weights()) stream.run(op::Copy{kept, own_part});
  if (sharding_.gathers_across_hosts()) {
    gather_across_hosts(streams_.communicator, stream, sharding_.hosts(), whole);
  } else {
    streams_.communicator.all_gather(stream, is_in_place ? own_part : kept, whole);
  }
}

// Only the first gather after a change crosses the network. It fills the host's copy for the later ones.
void WeightStore::gather_through_host_copy(int unit, size_t segment) {
  Stream& stream = *streams_.communication;
  const Tensor whole = buffers_.wholes[unit][segment].slice({0, sharding_.partition(unit, segment).elements});
  const Tensor own_part = whole.slice(part_within_host(sharding_.hosts(), sharding_.rank, whole.elements()));
  const Tensor copy = buffers_.host_copies[unit][segment].slice({0, own_part.elements()});
  const bool is_stale = current_host_copies_.emplace(unit, segment).second;
  if (is_stale) gather_from_owners(unit, segment);
  if (copy.elements() > 0) stream.run(is_stale ? op::Copy{own_part, copy} : op::Copy{copy, own_part});
  if (!is_stale) gather_within_host(streams_.communicator, stream, sharding_.hosts(), whole);
}

}  // namespace zrun
