#include "comm/communicator.h"

#include <algorithm>
#include <map>

namespace zrun {
namespace {

class SingleRank final : public Communicator {
 public:
  int rank() const override { return 0; }
  int ranks() const override { return 1; }
  std::vector<std::string> exchange(const std::string& message) override { return {message}; }
  void abort(int /*exit_status*/) override {}

  void all_reduce(Stream& /*stream*/, const Tensor& /*values*/) override {}
  void all_to_all(Stream& /*stream*/, const Tensor& /*outgoing*/, const Tensor& /*incoming*/) override {}

  void reduce_scatter(Stream& stream, const Tensor& whole, const Tensor& shard) override {
    copy(stream, whole, shard, shard.elements());
  }

  void all_gather(Stream& stream, const Tensor& shard, const Tensor& whole) override {
    copy(stream, shard, whole, shard.elements());
  }

  std::unique_ptr<Collectives> make_group(const std::vector<int>& /*members*/) override {
    return std::make_unique<SingleRank>();
  }

 private:
  static void copy(Stream& stream, const Tensor& from, const Tensor& to, int64_t elements) {
    if (from.data == to.data || elements == 0) return;
    stream.run(op::Convert{from.shaped(1, elements), to.shaped(1, elements)});
  }
};

std::vector<int> ranks_with_label_of(int rank, const std::vector<int>& labels) {
  std::vector<int> members;
  for (int other = 0; other < std::ssize(labels); ++other) {
    if (labels[other] == labels[rank]) members.push_back(other);
  }
  return members;
}

}  // namespace

int rank_in_group(const std::vector<int>& members, int rank) {
  const auto found = std::ranges::find(members, rank);
  expect(found != members.end() && std::ranges::is_sorted(members), "a sorted group that includes this rank");
  return static_cast<int>(found - members.begin());
}

HostGroups make_host_groups(Communicator& communicator, const std::string& host) {
  std::map<std::string, int> host_numbers;
  std::vector<int> ranks_on_host(communicator.ranks());
  std::vector<int> local_ranks;
  HostGroups groups;
  for (const std::string& name : communicator.exchange(host)) {
    const int number = host_numbers.try_emplace(name, static_cast<int>(host_numbers.size())).first->second;
    groups.host_of_rank.push_back(number);
    local_ranks.push_back(ranks_on_host[number]++);
  }
  groups.within_host = communicator.make_group(ranks_with_label_of(communicator.rank(), groups.host_of_rank));
  groups.across_hosts = communicator.make_group(ranks_with_label_of(communicator.rank(), local_ranks));
  return groups;
}

std::unique_ptr<Communicator> make_single_rank_communicator() { return std::make_unique<SingleRank>(); }

}  // namespace zrun
