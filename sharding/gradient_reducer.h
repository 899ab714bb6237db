#pragma once

#include <optional>

#include "sharding/sharding.h"
#include "sharding/streams.h"

namespace zrun {

// In round k, a rank computes micro-batch k * ranks + Sharding::position(), if the step has that many.
struct RoundPosition {
  int64_t first_micro_batch = 0;
  int working_ranks = 1;
  bool last = true;  // As far as is known, the step has no more gradients.
  uint64_t rounding_key = 0;

  bool first() const { return first_micro_batch == 0; }
};

struct GradientBuffer {
  Tensor values;
  bool accumulate = false;  // If not, every parameter's gradient must be overwritten.
};

// Sums the micro-batches' gradients, on the communication stream, into the ranks that update them.
class GradientReducer {
 public:
  struct Buffers {
    Buffers(Arena& arena, const Sharding& sharding);
    std::vector<Tensor> wholes;
    std::vector<Tensor> shards;
    std::array<Tensor, slot_count> slots;  // With shared memory, a row for each rank.
    Tensor received;
  };

  GradientReducer(const Sharding& sharding, Streams& streams, Buffers buffers);

  // Each unit numbers its micro-batches itself, from the last clear() on.
  GradientBuffer open(int unit, RoundPosition round);
  void submit(int unit, RoundPosition round);
  // Reduces the unit unless a last round already has. First order the communication stream after compute.
  void settle(int unit);
  void clear();
  bool empty() const;

  // The summed gradient of Sharding::held(unit), once it is settled or a last round has been reduced.
  Tensor held(int unit) const;

 private:
  struct Tally {
    int64_t micro_batches = 0;
    bool reduced = false;
  };

  void make_sum_local_again(int unit);
  void reduce(int unit, RoundPosition round);
  bool uses_slot(int unit) const;
  Tensor local_buffer(int unit) const;
  void reduce_in_order(int unit, RoundPosition round);
  void reduce_in_shared_memory(int unit, RoundPosition round);
  void reduce_natively(int unit, RoundPosition round);
  void reduce_local_sums(int unit, RoundPosition round);
  void add_to_held(int unit, const Tensor& piece, RoundPosition round, bool accumulate);

  const Sharding& sharding_;
  Streams& streams_;
  Buffers buffers_;
  std::vector<std::unique_ptr<Event>> slot_reduced_;
  std::array<std::optional<int>, slot_count> open_units_;
  std::vector<Tally> tallies_;  // By unit.
};

}  // namespace zrun
