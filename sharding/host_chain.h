#pragma once

#include "comm/communicator.h"
#include "comm/hosts.h"
#include "sharding/layout.h"

namespace zrun {

// The ordered reduction of one unit across hosts. The term of the rank at position p is added p-th, so the
// result has the bits of ((g0 + g1) + g2) + ..., but the terms never leave their host. Only the running sum
// does:
//
//   owners --(the sum of earlier rounds)--> host 0 --> host 1 --> ... --> last host --> owners
//
// The unit is cut into as many tracks as the largest host has ranks. On each host one rank handles a track,
// so that all network cards are used. Each track is cut into pieces, which move along the hosts as a
// pipeline: host h adds its terms to piece i in tick i + h. Both ends of a message post it in the same tick,
// so no ranks can wait for each other in a circle.
class HostChain {
 public:
  struct Terms {
    int count = 1;            // The ranks at the first `count` positions have one.
    bool accumulate = false;  // They are added to the owners' present sums.
  };

  // For a vector of `elements` that is sharded over the hosts' ranks.
  HostChain(Hosts hosts, int64_t elements, DeviceKind device);

  int64_t scratch_elements() const { return 3 * tracks_ * piece_elements_; }

  // Collective. `term` is this rank's whole fp32 gradient, and `sum` its owned part of the result. `noise` is
  // that of the first term's first element.
  void reduce(Communicator& communicator, Stream& stream, Terms terms, const Tensor& term, const Tensor& sum,
              const Tensor& scratch, FoldNoise noise) const;

  int64_t pieces() const { return ceil_div(track_elements_, piece_elements_); }  // Of a track.
  int64_t ticks(Terms terms) const { return pieces() + last_host(terms) + 1; }
  // The elements of the sum that leave the host.
  int64_t elements_sent(int host, Terms terms) const;
  // An upper bound on the sends and receives of any rank.
  int64_t most_calls() const;

 private:
  // Where a message's elements lie on the rank at one of its ends.
  enum class Place { term, collected_terms, running_sum, owned_sum };
  struct End {
    int rank = 0;
    Place place = Place::term;
  };
  struct Message {
    End from;
    End to;
    int64_t track = 0;
    int64_t piece = 0;
    Range elements;
  };
  class Buffers;

  int last_host(Terms terms) const { return hosts_.host_at(terms.count - 1); }
  Range positions_with_terms(int host, Terms terms) const {
    return hosts_.positions(host).overlap({0, terms.count});
  }
  // Empty if there is no such piece.
  Range elements_of(int64_t track, int64_t piece) const;
  // The rank's messages of one tick, in an order on which all ranks agree. Some may be to itself.
  std::vector<Message> messages_of(int rank, int64_t tick, Terms terms) const;

  Hosts hosts_;
  Partition partition_;
  int64_t tracks_;
  int64_t track_elements_;
  int64_t piece_elements_ = 0;
};

}  // namespace zrun
