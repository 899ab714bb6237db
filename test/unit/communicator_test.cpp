#include "comm/mpi_communicator.h"
#include "test/support/checks.h"
#include "test/support/ranks.h"
#include "test/support/workbench.h"

namespace zrun::test {
namespace {

// Small whole numbers, whose sums are exact in any order.
double value_of(int64_t rank, int64_t index) { return static_cast<double>((index % 1009) + (rank * 7)); }

// Returns the names of the collectives that gave a wrong result on this rank.
std::string failed_collectives(Communicator& communicator, int64_t share) {
  const int64_t rank = communicator.rank();
  const int64_t ranks = communicator.ranks();
  Workbench bench(1);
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

  for (const int64_t senders : {int64_t{1}, ranks}) {
    const Tensor incoming = bench.constant(DType::f32, senders, share - 1, -1);
    communicator.all_to_all(bench.stream(), whole.shaped(ranks, share).block({0, ranks}, {1, share}),
                            incoming);
    check("all_to_all ", incoming, [&](int64_t i) {
      const int64_t sender = i / (share - 1);
      return sender == rank ? -1 : value_of(sender, (rank * share) + 1 + (i % (share - 1)));
    });
  }

  communicator.all_reduce(bench.stream(), whole);
  check("all_reduce ", whole, sum_at);

  const std::vector<std::string> messages = communicator.exchange(std::string(rank, '\0'));
  for (int64_t sender = 0; sender < ranks; ++sender) {
    if (messages[sender] != std::string(sender, '\0')) failed += "exchange ";
  }
  return failed;
}

TEST_CASE("collectives among threads", "[communicator]") {
  const int ranks = GENERATE(1, 2, 5);
  const auto failures =
      on_ranks(ranks, [](Communicator& communicator) { return failed_collectives(communicator, 1001); });
  CHECK(failures == std::vector<std::string>(ranks));
}

TEST_CASE("an abort releases the ranks that wait", "[communicator]") {
  CHECK_THROWS_WITH(on_ranks(3,
                             [](Communicator& communicator) {
                               expect(communicator.rank() != 2, "a healthy rank");
                               return communicator.exchange("");
                             }),
                    "another rank failed");
}

TEST_CASE("collectives over MPI, also past the size of one message", "[.][mpi]") {
  const auto communicator = make_mpi_communicator();
  for (const int64_t share : {2, 1001, 2'200'003}) CHECK(failed_collectives(*communicator, share).empty());
}

}  // namespace
}  // namespace zrun::test
