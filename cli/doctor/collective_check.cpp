#include "cli/doctor/collective_check.h"

#include "core/stopwatch.h"

namespace zrun {
namespace {

// Small whole numbers, whose sums are exact in any order.
double value_of(int64_t rank, int64_t index) { return static_cast<double>((index % 1009) + (rank * 7)); }

}  // namespace

std::string failed_collectives(Communicator& communicator, check::Bench& bench, int64_t share) {
  const int64_t rank = communicator.rank();
  const int64_t ranks = communicator.ranks();
  std::string failed;
  const auto check = [&](const char* name, const Tensor& tensor, const auto& want) {
    const std::vector<double> got = bench.read(tensor).values;
    for (int64_t i = 0; i < std::ssize(got); ++i) {
      if (got[i] == want(i)) continue;
      failed += name;
      return;
    }
  };
  const auto sum_at = [&](int64_t index) {
    return (value_of(0, index) + value_of(ranks - 1, index)) * static_cast<double>(ranks) / 2;
  };
  std::vector<float> values(share * ranks);
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = static_cast<float>(value_of(rank, i));
  const Tensor whole = bench.filled(DType::f32, 1, share * ranks, values);

  const Tensor shard = bench.unwritten(DType::f32, 1, share);
  communicator.reduce_scatter(bench.stream(), whole, shard);
  check("reduce_scatter ", shard, [&](int64_t i) { return sum_at((rank * share) + i); });

  const Tensor gathered = bench.unwritten(DType::f32, 1, share * ranks);
  communicator.all_gather(bench.stream(), shard, gathered);
  check("all_gather ", gathered, sum_at);

  const Tensor halves = bench.constant(DType::bf16, 1, share * ranks, static_cast<float>(rank));
  communicator.all_gather(bench.stream(), halves.slice({rank * share, (rank + 1) * share}), halves);
  check("all_gather_in_place ", halves, [&](int64_t i) {
    const int64_t owner = i / share;
    return static_cast<double>(owner);
  });

  communicator.all_gather(bench.stream(), shard.slice({0, 0}), gathered.slice({0, 0}));
  communicator.reduce_scatter(bench.stream(), whole.slice({0, 0}), shard.slice({0, 0}));
  communicator.all_reduce(bench.stream(), whole.slice({0, 0}));
  communicator.all_to_all(bench.stream(), whole.shaped(ranks, share), gathered.shaped(0, share));
  check("nothing_to_move ", gathered, sum_at);

  for (const int64_t senders : {int64_t{1}, (ranks + 1) / 2, ranks}) {
    const Tensor incoming = bench.constant(DType::f32, senders, share - 1, -1);
    communicator.all_to_all(bench.stream(), whole.shaped(ranks, share).block({0, ranks}, {1, share}),
                            incoming);
    check("all_to_all ", incoming, [&](int64_t i) {
      const int64_t sender = i / (share - 1);
      return sender == rank ? -1 : value_of(sender, (rank * share) + 1 + (i % (share - 1)));
    });
  }

  if (ranks > 1) {
    // Two pieces between the same ranks must arrive in their order.
    const auto next = static_cast<int>((rank + 1) % ranks);
    const auto previous = static_cast<int>((rank + ranks - 1) % ranks);
    const Tensor incoming = bench.unwritten(DType::f32, 1, share);
    communicator.transfer(bench.stream(),
                          {{{next, whole.slice({1, share})}, {next, whole.slice({0, 1})}},
                           {{previous, incoming.slice({1, share})}, {previous, incoming.slice({0, 1})}}});
    check("transfer ", incoming, [&](int64_t i) { return value_of(previous, i); });
  }

  communicator.all_reduce(bench.stream(), whole);
  check("all_reduce ", whole, sum_at);

  const std::vector<std::string> messages = communicator.exchange(std::string(rank, '\0'));
  for (int64_t sender = 0; sender < ranks; ++sender) {
    if (messages[sender] != std::string(sender, '\0')) failed += "exchange ";
  }
  return failed;
}

std::vector<check::Rate> measure_collectives(Communicator& communicator, check::Bench& bench, int64_t bytes) {
  constexpr int repeats = 5;
  const int64_t ranks = communicator.ranks();
  const int64_t share = round_up(bytes / element_bytes(DType::f32) / ranks, 1024);
  const Tensor whole = bench.allocate(DType::f32, ranks, share);
  const Tensor incoming = bench.allocate(DType::f32, ranks, share);
  const Tensor shard = incoming.row_range({0, 1});
  const Tensor flat = whole.shaped(1, whole.elements());
  Stream& stream = bench.stream();
  bench.run(op::Zero{whole});

  const auto measure = [&](const char* name, int64_t passes, const auto& collective) {
    collective();
    stream.synchronize();
    communicator.exchange("");
    const Stopwatch watch;
    for (int i = 0; i < repeats; ++i) collective();
    stream.synchronize();
    const double seconds = watch.seconds();
    const auto sent_bytes = static_cast<double>(repeats * passes * (ranks - 1) * shard.bytes());
    return check::Rate{name, sent_bytes / seconds, check::RateUnit::bytes};
  };
  return {measure("all-reduce", 2, [&] { communicator.all_reduce(stream, flat); }),
          measure("reduce-scatter", 1, [&] { communicator.reduce_scatter(stream, flat, shard); }),
          measure("all-gather", 1, [&] { communicator.all_gather(stream, shard, flat); }),
          measure("all-to-all", 1, [&] { communicator.all_to_all(stream, whole, incoming); })};
}

}  // namespace zrun
