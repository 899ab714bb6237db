#pragma once

#include <fmt/ranges.h>

#include "comm/communicator.h"
#include "test/support/workbench.h"

namespace zrun::test {

// Runs each collective of `group`. Every member contributes values that are derived from its rank in the job.
// Returns the names of the collectives whose result is not that of `members`.
inline std::string failed_in_group(Collectives& group, const std::vector<int>& members, Workbench& bench) {
  const int64_t size = std::ssize(members);
  if (group.ranks() != size) return "ranks ";
  const int own = group.rank();
  const auto value = [](int job_rank, int64_t index) {
    return static_cast<float>((int64_t{100} * job_rank) + index);
  };
  std::vector<float> values;
  std::vector<double> sums(size);
  std::vector<double> received;
  for (int64_t i = 0; i < size; ++i) {
    values.push_back(value(members[own], i));
    for (const int member : members) sums[i] += value(member, i);
    received.push_back(i == own ? -1 : value(members[i], own));
  }
  const Tensor whole = bench.filled(DType::f32, 1, size, values);
  const Tensor shard = bench.unwritten(DType::f32, 1, 1);
  const Tensor gathered = bench.unwritten(DType::f32, 1, size);
  const Tensor incoming = bench.constant(DType::f32, size, 1, -1);
  group.reduce_scatter(bench.stream(), whole, shard);
  group.all_gather(bench.stream(), shard, gathered);
  group.all_to_all(bench.stream(), whole.shaped(size, 1), incoming);
  group.all_reduce(bench.stream(), whole);

  std::string failed;
  if (bench.read(shard).values != std::vector{sums[own]}) failed += "reduce_scatter ";
  if (bench.read(gathered).values != sums) failed += "all_gather ";
  if (bench.read(incoming).values != received) failed += "all_to_all ";
  if (bench.read(whole).values != sums) failed += "all_reduce ";
  return failed;
}

// Places up to five ranks on two uneven, interleaved hosts, and checks both groups of each. Empty on success.
inline std::string failed_in_host_groups(Communicator& communicator, Workbench& bench) {
  using Groups = std::vector<std::vector<int>>;
  const std::vector<int> hosts{0, 1, 1, 0, 1};
  const int rank = communicator.rank();
  const auto own_among = [&](const Groups& partition) {
    std::vector<int> members = *std::ranges::find_if(
        partition, [&](const auto& group) { return std::ranges::count(group, rank) > 0; });
    std::erase_if(members, [&](int member) { return member >= communicator.ranks(); });
    return members;
  };
  const HostGroups groups = make_host_groups(communicator, hosts.at(rank) == 0 ? "zebra" : "aardvark");
  std::string failed = failed_in_group(*groups.within_host, own_among({{0, 3}, {1, 2, 4}}), bench);
  failed += failed_in_group(*groups.across_hosts, own_among({{0, 1}, {2, 3}, {4}}), bench);
  failed += failed_in_group(communicator, own_among({{0, 1, 2, 3, 4}}), bench);
  if (groups.host_of_rank != std::vector(hosts.begin(), hosts.begin() + communicator.ranks())) {
    failed += "hosts ";
  }
  communicator.exchange("");
  return failed;
}

}  // namespace zrun::test
