#pragma once

#include <memory>

#include "comm/job_control.h"
#include "compute/device.h"

namespace zrun {

// One rank's part in an exchange between pairs of ranks.
struct Transfer {
  struct Piece {
    int peer = 0;  // Never the rank itself.
    Tensor vector;
  };

  std::vector<Piece> sends;
  std::vector<Piece> receives;

  bool empty() const { return sends.empty() && receives.empty(); }
};

// Tensor collectives among a job's ranks. All ranks make the same calls in the same order. Each call is
// queued on `stream`.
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

  // A rank's n-th send to a peer lands in that peer's n-th receive from it, which must be as long. A rank
  // without pieces makes the call too, but need not wait for the others. The job cannot compare calls that
  // differ by rank, so the caller records the collective that they make up.
  virtual void transfer(Stream& stream, Transfer pieces) = 0;
};

// A job together with the collectives among all of its ranks. Code that needs only one half takes that half.
class Communicator : public JobControl, public Collectives {
 public:
  int rank() const override = 0;
  int ranks() const override = 0;
  Communicator* cpu_communicator() override { return this; }

  // Each of the first incoming.rows ranks sends row r of its `outgoing` to rank r, where it lands in the
  // sender's row of `incoming`. A rank sends nothing to itself.
  void all_to_all(Stream& stream, const Tensor& outgoing, const Tensor& incoming);
};

// The pieces of that all-to-all. Ranks start with different peers, so that they do not all send to one first.
Transfer all_to_all_pieces(int rank, int ranks, const Tensor& outgoing, const Tensor& incoming);

// An all-gather as pieces. It leaves this rank's own part of `whole` to the caller.
Transfer all_gather_pieces(int rank, int ranks, const Tensor& shard, const Tensor& whole);

// A job of one rank, on any device.
std::unique_ptr<Communicator> make_single_rank_communicator();

// Ranks that are threads of one process, on the CPU device.
std::vector<std::unique_ptr<Communicator>> make_thread_communicators(int ranks);

}  // namespace zrun
