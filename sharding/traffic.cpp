#include "sharding/traffic.h"

namespace zrun {
namespace {

Traffic traffic_if_trained(const Sharding& sharding, std::span<const int> borrow_order, int64_t rounds) {
  const auto sent = [&](int unit) { return sharding.partition(unit).share() * (sharding.ranks - 1); };
  int64_t once = 0;
  for (int unit = 0; unit < sharding.layout->unit_count(); ++unit) once += sent(unit);

  // A unit that is still in its slot is not gathered again. Only a step's first round starts with none.
  std::array<int, slot_count> occupants{-1, -1, -1};
  const auto gathered_in_next_round = [&] {
    int64_t elements = 0;
    for (const int unit : borrow_order) {
      if (std::exchange(occupants.at(sharding.slot_of(unit)), unit) != unit) elements += sent(unit);
    }
    return elements;
  };
  int64_t gathered = sharding.shards_state() ? once : 0;
  if (sharding.shards_weights()) {
    gathered = gathered_in_next_round();
    gathered += (rounds - 1) * gathered_in_next_round();
  }

  int64_t reduced = sharding.shards_gradients() ? rounds * once : once;
  if (!sharding.shards_state()) {
    reduced = 2 * (sharding.layout->grains() * grain_elements / sharding.ranks) * (sharding.ranks - 1);
  }
  return {stored_bytes(DType::f32, reduced), stored_bytes(sharding.options.weight_type, gathered)};
}

}  // namespace

Traffic step_traffic(const Sharding& sharding, std::span<const int> borrow_order) {
  const int64_t rounds = ceil_div(sharding.options.micro_batches, sharding.ranks);
  Traffic traffic = traffic_if_trained(sharding, borrow_order, rounds);
  if (const std::optional<Sharding> base = sharding.of_base(); base && base->shards_weights()) {
    traffic.weight_bytes += traffic_if_trained(*base, borrow_order, rounds).weight_bytes;
  }
  return traffic;
}

std::set<CollectiveCall> collective_calls(const Sharding& sharding) {
  using enum CollectiveCall::Kind;
  std::set<CollectiveCall> calls;
  const auto add = [&](CollectiveCall::Kind kind, DType type, int64_t elements) {
    if (elements > 0) calls.insert({kind, stored_bytes(type, elements)});
  };
  add(all_reduce, DType::f32, sharding.statistics_elements());
  add(all_reduce, DType::f32, sharding.loss_elements());
  const std::optional<Sharding> base = sharding.of_base();
  for (int unit = 0; unit < sharding.layout->unit_count(); ++unit) {
    if (!sharding.shards_state()) {
      add(all_reduce, DType::f32, sharding.partition(unit).elements);
      continue;
    }
    const int64_t share = sharding.partition(unit).share();
    add(all_gather, sharding.options.weight_type, share);
    if (base) add(all_gather, base->options.weight_type, base->partition(unit).share());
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
