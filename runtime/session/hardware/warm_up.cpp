#include "runtime/session/hardware/warm_up.h"

#include "core/text.h"
#include "sharding/host_chain.h"
#include "sharding/host_gather.h"

namespace zrun {
namespace {

using CallKind = CollectiveCall::Kind;

constexpr int64_t compared_at_once = mebi;

// A stretch of a random sequence that any rank can draw again.
struct Pattern {
  int sequence = 0;
  int64_t first_element = 0;
  float deviation = 1;

  op::RandomNormal into(const Tensor& out, int64_t offset = 0) const {
    return {out, deviation, mix64(sequence + 1), first_element + offset};
  }
};

bool holds_pattern(check::Bench& bench, const Tensor& values, const Pattern& pattern, const Tensor& scratch) {
  // The limit on a grain's summed squared error. Rounding in any order stays far below it, and one wrong
  // element exceeds it.
  const double tolerance = 1e-4 * pattern.deviation * pattern.deviation;
  const Tensor squares = bench.allocate(DType::f32, 1, ceil_div(values.elements(), grain_elements));
  for_each_chunk({0, values.elements()}, scratch.elements(), [&](Range part) {
    const Range grains{part.begin / grain_elements, ceil_div(part.end, grain_elements)};
    const Tensor padded = scratch.shaped(grains.size(), grain_elements);
    const Tensor errors = scratch.slice({0, part.size()});
    bench.run(op::Zero{padded});
    bench.run(pattern.into(errors, part.begin));
    bench.run(op::Scale{values.slice(part), errors, -1, errors});
    bench.run(op::SumRowSquares{padded, squares.slice(grains)});
  });
  return std::ranges::all_of(bench.read(squares).values, [&](double sum) { return sum <= tolerance; });
}

bool names_whole_vector(CallKind kind) {
  return kind == CallKind::all_reduce || kind == CallKind::host_chain || kind == CallKind::gather_within_host;
}

bool moves_right_values(Communicator& communicator, check::Bench& bench, CollectiveCall call,
                        const Hosts& hosts) {
  const int rank = communicator.rank();
  const int ranks = communicator.ranks();
  const int64_t share = call.bytes / element_bytes(DType::f32);
  const auto vector = [&](int64_t elements) { return bench.allocate(DType::f32, 1, elements); };
  const auto part_of = [&](int owner) { return Range{0, share}.shifted(owner * share); };
  const Tensor whole = vector(names_whole_vector(call.kind) ? share : share * ranks);
  const Tensor scratch = vector(std::min(round_up(whole.elements(), grain_elements), compared_at_once));
  // Each rank's term has a scale of its own, so that counting one rank twice and leaving another out is
  // noticed.
  const Pattern term{.deviation = static_cast<float>(rank + 1)};
  const float sum_deviation = static_cast<float>(ranks) * static_cast<float>(ranks + 1) / 2;

  if (call.kind == CallKind::all_reduce) {
    bench.run(term.into(whole));
    communicator.all_reduce(bench.stream(), whole);
    return holds_pattern(bench, whole, {.deviation = sum_deviation}, scratch);
  }
  if (call.kind == CallKind::reduce_scatter) {
    const Tensor shard = vector(share);
    bench.run(term.into(whole));
    communicator.reduce_scatter(bench.stream(), whole, shard);
    return holds_pattern(bench, shard, {0, rank * share, sum_deviation}, scratch);
  }
  if (call.kind == CallKind::host_chain) {
    // The second round also connects the owners to the first host. A round with idle hosts may connect others
    // later, which costs little, because NCCL's network connections share their buffers.
    const HostChain chain(hosts, share, DeviceKind::cuda);
    const Range owned = Partition{share, ranks}.owned(rank);
    const Tensor sum = vector(Partition{share, ranks}.share()).slice({0, owned.size()});
    const Tensor received = vector(chain.scratch_elements());
    bench.run(term.into(whole));
    for (const bool accumulate : {false, true}) {
      chain.reduce(communicator, bench.stream(), {ranks, accumulate}, whole, sum, received, {});
    }
    return owned.empty() || holds_pattern(bench, sum, {0, owned.begin, 2 * sum_deviation}, scratch);
  }
  if (call.kind == CallKind::gather_within_host) {
    const Range own = part_within_host(hosts, rank, share);
    bench.run(op::Zero{whole});
    if (!own.empty()) bench.run(Pattern{0, own.begin}.into(whole.slice(own)));
    gather_within_host(communicator, bench.stream(), hosts, whole);
    return holds_pattern(bench, whole, {}, scratch);
  }
  if (call.kind == CallKind::all_gather) {
    bench.run(op::Zero{whole});
    bench.run(Pattern{0, rank * share}.into(whole.slice(part_of(rank))));
    communicator.all_gather(bench.stream(), whole.slice(part_of(rank)), whole);
    return holds_pattern(bench, whole, {}, scratch);
  }
  const Tensor incoming = vector(share * ranks);
  for (int peer = 0; peer < ranks; ++peer) {
    bench.run(Pattern{peer, rank * share}.into(whole.slice(part_of(peer))));
  }
  bench.run(op::Zero{incoming});
  bench.run(op::Copy{whole.slice(part_of(rank)), incoming.slice(part_of(rank))});
  communicator.all_to_all(bench.stream(), whole.shaped(ranks, share), incoming.shaped(ranks, share));
  return holds_pattern(bench, incoming, {rank}, scratch);
}

}  // namespace

int64_t warm_up_bytes(CollectiveCall call, const Hosts& hosts) {
  const int64_t ranks = hosts.ranks();
  const std::array<int64_t, 6> parts_by_kind{1, ranks + 1, ranks, 2 * ranks, 1, 1};
  int64_t buffers = parts_by_kind.at(static_cast<size_t>(call.kind)) * call.bytes;
  if (call.kind == CallKind::host_chain) {
    const HostChain chain(hosts, call.bytes / element_bytes(DType::f32), DeviceKind::cuda);
    buffers += (call.bytes / ranks) + stored_bytes(DType::f32, grain_elements + chain.scratch_elements());
  }
  return buffers + (buffers / grain_elements) + stored_bytes(DType::f32, 2 * compared_at_once);
}

std::string warm_up(Communicator& communicator, check::Bench& bench, CollectiveCall call,
                    const Hosts& hosts) {
  constexpr std::array names{"an all-reduce", "a reduce-scatter",         "an all-gather",
                             "an all-to-all", "a reduction across hosts", "an all-gather within a host"};
  const bool is_right = moves_right_values(communicator, bench, call, hosts);
  bench.clear();
  if (is_right) return {};
  return fmt::format("{} of {}", names.at(static_cast<size_t>(call.kind)), format_bytes(call.bytes));
}

}  // namespace zrun
