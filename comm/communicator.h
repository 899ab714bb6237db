#pragma once

#include <memory>

#include "comm/job_control.h"
#include "compute/device.h"

namespace zrun {

// Tensor collectives among a group of ranks, which rank() numbers from 0. All members make the same calls in
// the same order. Each call is queued on `stream`, which must be the same stream for all groups of a rank.
class Collectives {
 public:
  virtual ~Collectives() = default;

  virtual int rank() const = 0;
  virtual int ranks() const = 0;

  // Sums an fp32 vector in place. The back end chooses the order of the sum.
  virtual void all_reduce(Stream& stream, const Tensor& values) = 0;

  // `whole` is an fp32 vector of ranks() equal parts. `shard` becomes the sum of part rank() over all ranks.
  virtual void reduce_scatter(Stream& stream, const Tensor& whole, const Tensor& shard) = 0;

  // Part r of `whole` becomes rank r's `shard`. The shard may be this rank's own part of `whole`.
  virtual void all_gather(Stream& stream, const Tensor& shard, const Tensor& whole) = 0;

  // Each of the first incoming.rows ranks sends row r of its `outgoing` to rank r, where it lands in the
  // sender's row of `incoming`. A rank sends nothing to itself.
  virtual void all_to_all(Stream& stream, const Tensor& outgoing, const Tensor& incoming) = 0;
};

// A job together with the collectives among all of its ranks. Code that needs only one half takes that half.
class Communicator : public JobControl, public Collectives {
 public:
  int rank() const override = 0;
  int ranks() const override = 0;
  Communicator* cpu_communicator() override { return this; }

  // Collective over the whole job, which it partitions: each rank passes the ranks of its own group, in
  // ascending order. The group shares the job's timeouts and failures. It must outlive the work that it has
  // queued, and must not outlive this communicator.
  virtual std::unique_ptr<Collectives> make_group(const std::vector<int>& members) = 0;
};

// The position of `rank` in a group, which is its rank there.
int rank_in_group(const std::vector<int>& members, int rank);

struct HostGroups {
  std::vector<int> host_of_rank;  // Hosts are numbered in the order of their lowest ranks.
  std::unique_ptr<Collectives> within_host;
  // The ranks whose within_host->rank() equals this rank's: one from each host that has that many ranks.
  std::unique_ptr<Collectives> across_hosts;
};

// Collective. Ranks that pass the same `host`, such as network_identity(), are on one host.
HostGroups make_host_groups(Communicator& communicator, const std::string& host);

// A job of one rank, on any device.
std::unique_ptr<Communicator> make_single_rank_communicator();

// Ranks that are threads of one process, on the CPU device.
std::vector<std::unique_ptr<Communicator>> make_thread_communicators(int ranks);

}  // namespace zrun
