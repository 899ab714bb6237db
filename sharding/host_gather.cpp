#include "sharding/host_gather.h"

#include "comm/call_ledger.h"
#include "sharding/layout.h"

namespace zrun {
namespace {

void add_piece(Transfer& pieces, int rank, int from, int to, const Tensor& vector) {
  if (from == to || vector.elements() == 0) return;
  if (from == rank) pieces.sends.push_back({to, vector});
  if (to == rank) pieces.receives.push_back({from, vector});
}

void add_pieces_for_host(Transfer& pieces, const Hosts& hosts, int rank, int from, const Tensor& vector) {
  const Range positions = hosts.positions(hosts.host_of(rank));
  for (int64_t position = positions.begin; position < positions.end; ++position) {
    add_piece(pieces, rank, from, hosts.rank_at(position), vector);
  }
}

}  // namespace

void gather_across_hosts(Communicator& communicator, Stream& stream, const Hosts& hosts,
                         const Tensor& whole) {
  const int rank = communicator.rank();
  const int count = hosts.count();
  const int own_host = hosts.host_of(rank);
  const int64_t share = whole.elements() / hosts.ranks();
  const auto part_of = [&](int origin, int64_t index) {
    return whole.slice(Range{0, share}.shifted(share * hosts.member(origin, index)));
  };
  communicator.record({Call::Kind::all_gather, stored_bytes(whole.type, share)});

  // On every host, the i-th rank carries the part of the origin's i-th rank.
  for (int step = 0; step + 1 < count; ++step) {
    Transfer pieces;
    for (const int from : {own_host, (own_host + count - 1) % count}) {
      const int origin = (from + count - step) % count;
      for (int64_t index = 0; index < hosts.positions(origin).size(); ++index) {
        add_piece(pieces, rank, hosts.member(from, index), hosts.member((from + 1) % count, index),
                  part_of(origin, index));
      }
    }
    communicator.transfer(stream, std::move(pieces));
  }
  Transfer pieces;
  for (int origin = 0; origin < count; ++origin) {
    for (int64_t index = 0; index < hosts.positions(origin).size(); ++index) {
      add_pieces_for_host(pieces, hosts, rank, hosts.member(own_host, index), part_of(origin, index));
    }
  }
  communicator.transfer(stream, std::move(pieces));
}

Range part_within_host(const Hosts& hosts, int rank, int64_t elements) {
  const Range positions = hosts.positions(hosts.host_of(rank));
  return Partition{elements, static_cast<int>(positions.size())}.owned(
      static_cast<int>(hosts.position_of(rank) - positions.begin));
}

void gather_within_host(Communicator& communicator, Stream& stream, const Hosts& hosts, const Tensor& whole) {
  const int rank = communicator.rank();
  const Range positions = hosts.positions(hosts.host_of(rank));
  communicator.record({Call::Kind::all_gather, whole.bytes()});
  Transfer pieces;
  for (int64_t position = positions.begin; position < positions.end; ++position) {
    const int from = hosts.rank_at(position);
    add_pieces_for_host(pieces, hosts, rank, from,
                        whole.slice(part_within_host(hosts, from, whole.elements())));
  }
  communicator.transfer(stream, std::move(pieces));
}

}  // namespace zrun
