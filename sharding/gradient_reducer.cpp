#include "sharding/gradient_reducer.h"

#include "sharding/host_chain.h"

namespace zrun {
namespace {

// Without slots, the model accumulates straight into the full-size gradient buffers.
bool has_slots(const Sharding& sharding) {
  return sharding.shards_gradients() || sharding.rounds_gradients();
}

// A buffer for each unit's trained segment: all of it, or this rank's shard.
std::vector<Tensor> take_gradients(Arena& arena, const Sharding& sharding, bool sharded) {
  std::vector<Tensor> buffers(sharding.layout->unit_count());
  for (int unit = 0; unit < std::ssize(buffers); ++unit) {
    const Partition partition = sharding.partition(unit);
    buffers[unit] = arena.take(MemoryUse::gradients, sharding.options.gradient_type,
                               sharded ? partition.share() : partition.padded_elements());
  }
  return buffers;
}

HostChain chain_for(const Sharding& sharding, int unit) {
  return {sharding.hosts(), sharding.partition(unit).elements, sharding.options.device};
}

// The fp32 elements that reducing the unit needs for what arrives from other ranks.
int64_t received_elements(const Sharding& sharding, int unit) {
  if (!sharding.shards_state() || sharding.shares_gradients()) return 0;
  if (sharding.reduces_in_chain()) return chain_for(sharding, unit).scratch_elements();
  const int64_t share = sharding.partition(unit).share();
  return sharding.reduces_in_order() ? std::min(share, sharding.window_elements()) * sharding.ranks : share;
}

FoldNoise noise_for(int unit, RoundPosition round, int64_t first_element) {
  return {extend_key(round.rounding_key, unit), round.first_micro_batch, first_element};
}

}  // namespace

GradientReducer::Buffers::Buffers(Arena& arena, const Sharding& sharding) {
  if (sharding.shards_state()) shards = take_gradients(arena, sharding, true);
  if (!sharding.shards_gradients()) wholes = take_gradients(arena, sharding, false);
  if (!has_slots(sharding)) return;
  std::array<int64_t, slot_count> sizes{};
  int64_t most_received = 0;
  for (int unit = 0; unit < sharding.layout->unit_count(); ++unit) {
    if (sharding.accumulates_in_place(unit)) continue;
    int64_t& size = sizes.at(sharding.slot_of(unit));
    size = std::max(size, sharding.partition(unit).padded_elements());
    most_received = std::max(most_received, received_elements(sharding, unit));
  }
  const bool shares = sharding.shares_gradients();
  const int rows = shares ? sharding.ranks : 1;
  for (size_t i = 0; i < slot_count; ++i) {
    slots.at(i) = arena
                      .take(MemoryUse::buffers, DType::f32, rows * sizes.at(i),
                            shares ? MemoryPlace::shared : MemoryPlace::device)
                      .shaped(rows, sizes.at(i));
  }
  received = arena.take(MemoryUse::buffers, DType::f32, most_received);
}

GradientReducer::GradientReducer(const Sharding& sharding, Streams& streams, Buffers buffers)
    : sharding_(sharding),
      streams_(streams),
      buffers_(std::move(buffers)),
      slot_reduced_(streams.make_events(slot_count)),
      tallies_(sharding.layout->unit_count()) {}

bool GradientReducer::uses_slot(int unit) const {
  return has_slots(sharding_) && !sharding_.accumulates_in_place(unit);
}

Tensor GradientReducer::local_buffer(int unit) const {
  if (!uses_slot(unit)) return sharding_.shards_gradients() ? buffers_.shards[unit] : buffers_.wholes[unit];
  const int row = sharding_.shares_gradients() ? sharding_.rank : 0;
  return buffers_.slots.at(sharding_.slot_of(unit))
      .block({row, row + 1}, {0, sharding_.partition(unit).padded_elements()});
}

Tensor GradientReducer::held(int unit) const {
  const Tensor& sum = sharding_.shards_state() ? buffers_.shards[unit] : buffers_.wholes[unit];
  return sum.slice({0, sharding_.held(unit).size()});
}

GradientBuffer GradientReducer::open(int unit, RoundPosition round) {
  expect(!std::exchange(open_units_.at(sharding_.slot_of(unit)), unit),
         "a slot's gradient submitted before the next opens");
  round.first_micro_batch = tallies_[unit].micro_batches;
  if (std::exchange(tallies_[unit].reduced, false) && !sharding_.shards_gradients()) {
    make_sum_local_again(unit);
  }
  const Tensor values = local_buffer(unit);
  if (!uses_slot(unit) && !round.first()) return {values, true};

  streams_.compute->wait(*slot_reduced_[sharding_.slot_of(unit)]);
  if (sharding_.position() < round.working_ranks) {
    // The padding counts towards the gradient norm, and may still hold another unit's gradient.
    for (const Range gap : sharding_.layout->gaps(unit)) streams_.compute->run(op::Zero{values.slice(gap)});
  } else if (!sharding_.reduces_in_order()) {
    streams_.compute->run(op::Zero{values});  // NCCL and MPI sum a term from every rank, even an idle one.
  }
  return {values, false};
}

// Handles a gradient that arrives after stage 0 or 1 has already reduced. Each rank continues from its own
// shard of the sum, and from zero elsewhere, so that the next reduction counts every term once.
void GradientReducer::make_sum_local_again(int unit) {
  expect(!has_slots(sharding_), "no bf16 gradient after the last round");
  const Tensor whole = local_buffer(unit);
  const Range owned = sharding_.owned(unit);
  streams_.make_compute_wait_for_communication();
  for (const Range others : {Range{0, owned.begin}, Range{owned.end, sharding_.partition(unit).elements}}) {
    if (!others.empty()) streams_.compute->run(op::Zero{whole.slice(others)});
  }
  if (sharding_.shards_state()) streams_.compute->run(op::Copy{held(unit), whole.slice(owned)});
}

void GradientReducer::settle(int unit) {
  Tally& tally = tallies_[unit];
  if (tally.micro_batches == 0) {
    if (held(unit).elements() > 0) streams_.communication->run(op::Zero{held(unit)});
  } else if (!std::exchange(tally.reduced, true)) {
    expect(!has_slots(sharding_), "a last round for bf16 gradients");
    reduce(unit, {.first_micro_batch = tally.micro_batches});
  }
}

void GradientReducer::clear() { std::ranges::fill(tallies_, Tally{}); }

bool GradientReducer::empty() const {
  return std::ranges::all_of(tallies_, [](const Tally& tally) { return tally.micro_batches == 0; });
}

void GradientReducer::submit(int unit, RoundPosition round) {
  expect(std::exchange(open_units_.at(sharding_.slot_of(unit)), std::nullopt) == unit,
         "a submit of an open gradient");
  round.first_micro_batch = tallies_[unit].micro_batches;
  tallies_[unit] = {round.first_micro_batch + round.working_ranks,
                    round.last || sharding_.shards_gradients()};
  if (has_slots(sharding_) || round.last) reduce(unit, round);
}

void GradientReducer::reduce(int unit, RoundPosition round) {
  if (sharding_.partition(unit).elements == 0) return;
  const Range members = sharding_.layout->units()[unit].parameters;
  for (const Parameter& member :
       std::span(sharding_.layout->parameters()).subspan(members.begin, members.size())) {
    const Tensor gradient = local_buffer(unit).slice(member.elements);
    if (member.masked) streams_.compute->run(op::Zero{gradient});
    for (const Range frozen : member.traits.frozen_elements) {
      streams_.compute->run(op::Zero{gradient.slice(frozen)});
    }
  }
  streams_.order_after_compute(*streams_.communication);
  if (sharding_.accumulates_in_place(unit)) return;
  streams_.traced({Lane::communication, "reduce unit", unit}, [&] {
    if (sharding_.shares_gradients()) {
      reduce_in_shared_memory(unit, round);
    } else if (sharding_.reduces_in_chain()) {
      chain_for(sharding_, unit)
          .reduce(streams_.communicator, *streams_.communication, {round.working_ranks, !round.first()},
                  local_buffer(unit), held(unit), buffers_.received, noise_for(unit, round, 0));
    } else if (sharding_.reduces_in_order()) {
      reduce_in_order(unit, round);
    } else if (sharding_.shards_gradients()) {
      reduce_natively(unit, round);
    } else {
      reduce_local_sums(unit, round);
    }
  });
  if (has_slots(sharding_)) streams_.communication->record(*slot_reduced_[sharding_.slot_of(unit)]);
}

// Each owner gets its piece of every rank's micro-batch and adds them in rank order, which is micro-batch
// order. So the sum is ((g0 + g1) + g2) + ... at any number of ranks.
void GradientReducer::reduce_in_order(int unit, RoundPosition round) {
  const int64_t share = sharding_.partition(unit).share();
  const Tensor shares = local_buffer(unit).shaped(sharding_.ranks, share);
  const Tensor sum = held(unit);
  for_each_chunk({0, share}, sharding_.window_elements(), [&](Range window) {
    const Tensor incoming = buffers_.received.shaped(round.working_ranks, window.size());
    streams_.communicator.all_to_all(*streams_.communication, shares.block({0, shares.rows}, window),
                                     incoming);
    const Range owned = window.overlap({0, sum.elements()});
    if (owned.empty()) return;
    streams_.communication->run(
        op::Fold{.pieces = incoming.block({0, incoming.rows}, {0, owned.size()}),
                 .sum = sum.slice(owned),
                 .accumulate = !round.first(),
                 .own_piece = shares.block({sharding_.rank, sharding_.rank + 1}, owned),
                 .own_row = sharding_.rank,
                 .noise = noise_for(unit, round, sharding_.held(unit).begin + owned.begin)});
  });
}

// The same sum, read straight from the other ranks' slots. The second meeting frees those.
void GradientReducer::reduce_in_shared_memory(int unit, RoundPosition round) {
  const Range owned = sharding_.owned(unit);
  streams_.meet_other_ranks(local_buffer(unit).bytes());
  if (!owned.empty()) {
    streams_.communication->run(
        op::Fold{.pieces = buffers_.slots.at(sharding_.slot_of(unit)).block({0, round.working_ranks}, owned),
                 .sum = held(unit),
                 .accumulate = !round.first(),
                 .noise = noise_for(unit, round, owned.begin)});
  }
  streams_.meet_other_ranks(0);
}

void GradientReducer::add_to_held(int unit, const Tensor& piece, RoundPosition round, bool accumulate) {
  const Tensor sum = held(unit);
  streams_.communication->run(op::Fold{.pieces = piece.slice({0, sum.elements()}),
                                       .sum = sum,
                                       .accumulate = accumulate,
                                       .noise = noise_for(unit, round, sharding_.held(unit).begin)});
}

void GradientReducer::reduce_natively(int unit, RoundPosition round) {
  const bool accumulate = sharding_.shards_gradients() && !round.first();
  const bool directly = !accumulate && !sharding_.rounds_gradients();
  const Tensor& shard = buffers_.shards[unit];
  const Tensor result = directly ? shard : buffers_.received.slice({0, shard.elements()});
  streams_.communicator.reduce_scatter(*streams_.communication, local_buffer(unit), result);
  if (!directly) add_to_held(unit, result, round, accumulate);
}

// Stages 0 and 1 communicate only in the last round. A bf16 sum is first added to that round's fp32 gradient,
// so that the reduction runs in fp32.
void GradientReducer::reduce_local_sums(int unit, RoundPosition round) {
  const Range all{0, sharding_.partition(unit).elements};
  const Tensor fresh = local_buffer(unit).slice(all);
  const Tensor earlier = buffers_.wholes[unit].slice(all);
  if (!round.last) {
    FoldNoise noise = noise_for(unit, round, 0);
    noise.first_piece += sharding_.rank;
    return streams_.communication->run(
        op::Fold{.pieces = fresh, .sum = earlier, .accumulate = !round.first(), .noise = noise});
  }
  if (sharding_.rounds_gradients() && !round.first()) {
    streams_.communication->run(op::Fold{.pieces = earlier, .sum = fresh, .accumulate = true});
  }
  if (sharding_.shards_state()) return reduce_natively(unit, round);
  streams_.communicator.all_reduce(*streams_.communication, fresh);
  if (sharding_.rounds_gradients()) add_to_held(unit, fresh, round, false);
}

}  // namespace zrun
