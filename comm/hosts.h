#pragma once

#include <limits>
#include <memory>
#include <span>

#include "comm/job_control.h"
#include "core/numbers.h"

namespace zrun {

// Which ranks are on which host. Hosts are numbered in the order of their lowest ranks. Listing the ranks
// host by host gives each a position, which equals its rank unless the launcher has dealt the ranks out in
// turns.
class Hosts {
 public:
  // One host, whose ranks exchange messages like any others.
  Hosts() = default;
  // Hosts of `ranks_per_host` consecutive ranks, as a plan assumes them. The last one may have fewer.
  static Hosts of_size(int ranks_per_host);
  // Ranks with equal names are on one host.
  static Hosts named(std::span<const std::string> name_by_rank, bool can_share_memory = false);

  // The same hosts if the number of ranks is theirs, and otherwise as many of the largest as it takes.
  Hosts with_ranks(int ranks) const;

  int ranks() const { return ranks_; }
  int count() const { return host_at(ranks_ - 1) + 1; }
  int largest() const { return std::min(size_, ranks_); }
  int smallest() const;
  bool are_consecutive() const { return !table_ || std::ranges::is_sorted(table_->rank_at); }
  // Whether there is one host, and all ranks can map the same memory.
  bool share_memory() const { return can_share_memory_ && count() == 1; }

  int position_of(int rank) const { return table_ ? table_->position_of[rank] : rank; }
  int rank_at(int64_t position) const {
    return table_ ? table_->rank_at[position] : static_cast<int>(position);
  }
  int host_at(int64_t position) const;
  int host_of(int rank) const { return host_at(position_of(rank)); }
  Range positions(int host) const;
  // Counts through the host's ranks, and starts again after the last.
  int member(int host, int64_t index) const {
    const Range own = positions(host);
    return rank_at(own.begin + (index % own.size()));
  }

 private:
  struct Table {
    std::vector<int> position_of;
    std::vector<int> rank_at;
    std::vector<int> starts;  // The first position of each host, and then the number of ranks.
  };

  int ranks_ = 1;
  int size_ = std::numeric_limits<int>::max();  // Of the largest host. A single host has no limit.
  bool can_share_memory_ = false;
  std::shared_ptr<const Table> table_;  // Absent if the hosts follow from size_.
};

std::string describe(const Hosts& hosts);  // 3 hosts with 2 to 5 ranks

// Collective. Ranks are on one host if they have the same kernel, host name and network namespace, or the
// same value in ZRUN_HOST.
Hosts find_hosts(JobControl& job);

}  // namespace zrun
