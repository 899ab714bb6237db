// This file is also part of the MPI module, which links to nothing else of zrun.

#include "comm/communicator.h"

namespace zrun {

Transfer all_to_all_pieces(int rank, int ranks, const Tensor& outgoing, const Tensor& incoming) {
  Transfer pieces;
  for (int distance = 1; distance < ranks && incoming.columns > 0; ++distance) {
    const int sender = (rank + ranks - distance) % ranks;
    const int receiver = (rank + distance) % ranks;
    if (sender < incoming.rows) pieces.receives.push_back({sender, incoming.row_range({sender, sender + 1})});
    if (rank < incoming.rows) {
      pieces.sends.push_back({receiver, outgoing.row_range({receiver, receiver + 1})});
    }
  }
  return pieces;
}

Transfer all_gather_pieces(int rank, int ranks, const Tensor& shard, const Tensor& whole) {
  const Tensor same_for_all{shard.data, shard.type, ranks, shard.elements(), 0};
  return all_to_all_pieces(rank, ranks, same_for_all, whole.shaped(ranks, shard.elements()));
}

}  // namespace zrun
