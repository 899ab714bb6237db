#include "comm/hosts.h"

#include <unistd.h>

#include <map>

#include "comm/rendezvous.h"
#include "comm/shared_memory.h"
#include "core/text.h"

namespace zrun {

Hosts Hosts::of_size(int ranks_per_host) {
  Hosts hosts;
  hosts.size_ = ranks_per_host;
  hosts.can_share_memory_ = true;
  return hosts;
}

Hosts Hosts::named(std::span<const std::string> name_by_rank, bool can_share_memory) {
  Hosts hosts;
  hosts.ranks_ = static_cast<int>(name_by_rank.size());
  hosts.can_share_memory_ = can_share_memory;
  std::map<std::string_view, size_t> numbers;
  std::vector<std::vector<int>> members;
  for (int rank = 0; rank < hosts.ranks_; ++rank) {
    const size_t number = numbers.try_emplace(name_by_rank[rank], numbers.size()).first->second;
    members.resize(numbers.size());
    members[number].push_back(rank);
  }
  if (members.size() == 1) return hosts;

  Table table{.position_of = std::vector<int>(hosts.ranks_), .starts = {0}};
  hosts.size_ = 0;
  for (const std::vector<int>& ranks : members) {
    for (const int rank : ranks) {
      table.position_of[rank] = static_cast<int>(table.rank_at.size());
      table.rank_at.push_back(rank);
    }
    table.starts.push_back(static_cast<int>(table.rank_at.size()));
    hosts.size_ = std::max(hosts.size_, static_cast<int>(ranks.size()));
  }
  hosts.table_ = std::make_shared<const Table>(std::move(table));
  return hosts;
}

Hosts Hosts::with_ranks(int ranks) const {
  Hosts hosts = *this;
  if (std::exchange(hosts.ranks_, ranks) != ranks) hosts.table_.reset();
  return hosts;
}

int Hosts::smallest() const {
  int64_t least = positions(count() - 1).size();
  for (int host = 0; table_ && host < count(); ++host) least = std::min(least, positions(host).size());
  return static_cast<int>(least);
}

int Hosts::host_at(int64_t position) const {
  if (!table_) return static_cast<int>(position / size_);
  return static_cast<int>(std::ranges::upper_bound(table_->starts, position) - table_->starts.begin()) - 1;
}

Range Hosts::positions(int host) const {
  if (table_) return {table_->starts[host], table_->starts[host + 1]};
  return Range{0, size_}.shifted(int64_t{host} * size_).overlap({0, ranks_});
}

std::string describe(const Hosts& hosts) {
  return fmt::format("{} with {}{}", format_count(hosts.count(), "host"),
                     hosts.smallest() < hosts.largest() ? fmt::format("{} to ", hosts.smallest()) : "",
                     format_count(hosts.largest(), "rank"));
}

Hosts find_hosts(JobControl& job) {
  if (job.ranks() == 1) return {};
  const std::string given = process_environment("ZRUN_HOST");
  const std::vector<std::string> names = job.exchange(given.empty() ? network_identity() : given);
  // Untouched, a segment costs nothing. If a limit such as `ulimit -v` forbids one of this size, it might
  // also forbid the run's, so the ranks send messages instead.
  const int64_t all_memory = ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE);
  return Hosts::named(names, share_memory(job, all_memory) != nullptr);
}

}  // namespace zrun
