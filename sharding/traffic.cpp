#include "sharding/traffic.h"

namespace zrun {

Traffic step_traffic(const Sharding& sharding, std::span<const int> borrow_order) {
  const int64_t rounds = ceil_div(sharding.options.micro_batches, sharding.ranks);
  const auto sent = [&](int unit, size_t segment) {
    return sharding.partition(unit, segment).share() * (sharding.ranks - 1);
  };
  int64_t trained = 0;
  for (int unit = 0; unit < sharding.layout->unit_count(); ++unit) trained += sent(unit, trained_segment);

  // A unit that is still in its slot is not gathered again. Only a step's first round finds the slots stale.
  std::array<int, slot_count> occupants{-1, -1, -1};
  const auto gathered_in_next_round = [&] {
    int64_t bytes = 0;
    for (const int unit : borrow_order) {
      if (std::exchange(occupants.at(sharding.slot_of(unit)), unit) == unit) continue;
      for (size_t segment = 0; segment < sharding.segment_count(unit); ++segment) {
        bytes += stored_bytes(sharding.weight_type(unit, segment), sent(unit, segment));
      }
    }
    return bytes;
  };
  int64_t gathered_bytes = sharding.shards_state() ? stored_bytes(sharding.options.weight_type, trained) : 0;
  if (sharding.shards_weights()) {
    gathered_bytes = gathered_in_next_round();
    gathered_bytes += (rounds - 1) * gathered_in_next_round();
  }

  int64_t reduced = sharding.shards_gradients() ? rounds * trained : trained;
  if (!sharding.shards_state()) {
    reduced = 2 * (sharding.layout->grains() * grain_elements / sharding.ranks) * (sharding.ranks - 1);
  }
  return {stored_bytes(DType::f32, reduced), gathered_bytes};
}

std::set<CollectiveCall> collective_calls(const Sharding& sharding) {
  using enum CollectiveCall::Kind;
  std::set<CollectiveCall> calls;
  const auto add = [&](CollectiveCall::Kind kind, DType type, int64_t elements) {
    if (elements > 0) calls.insert({kind, stored_bytes(type, elements)});
  };
  add(all_reduce, DType::f32, sharding.statistics_elements());
  add(all_reduce, DType::f32, sharding.loss_elements());
  for (int unit = 0; unit < sharding.layout->unit_count(); ++unit) {
    if (!sharding.shards_state()) {
      add(all_reduce, DType::f32, sharding.partition(unit).elements);
      continue;
    }
    for (size_t segment = 0; segment < sharding.segment_count(unit); ++segment) {
      if (!sharding.gathers(segment)) continue;
      add(all_gather, sharding.weight_type(unit, segment), sharding.partition(unit, segment).share());
    }
    const int64_t share = sharding.partition(unit).share();
    if (sharding.reduces_in_order()) {
      add(all_to_all, DType::f32, std::min(share, sharding.window_elements()));
      add(all_to_all, DType::f32, share % sharding.window_elements());
    } else {
      add(reduce_scatter, DType::f32, share);
    }
  }
  return calls;
}

}  // namespace zrun
