#pragma once

#include <functional>
#include <span>

#include "sharding/gradient_reducer.h"
#include "sharding/optimizer.h"
#include "sharding/state_store.h"
#include "sharding/weight_store.h"

namespace zrun {

class Engine;

// One micro-batch on each rank. This is all that a model sees of the engine. A rank without a micro-batch
// computes nothing, but must make the same calls, because they are collectives.
class Round {
 public:
  std::optional<int64_t> micro_batch() const;
  Stream& stream() const;

  // The result is valid until the next borrow. Borrows must follow Pass::borrow_order.
  UnitWeights borrow(int unit);

  GradientBuffer open_gradient(int unit);
  // Explicit, because a destructor must not start a collective while unwinding.
  void submit_gradient(int unit);

  // [1] f32, for the sum of the micro-batch's losses.
  Tensor loss_sum() const;

 private:
  friend Engine;
  Round(Engine& engine, RoundPosition position, bool ends_pass, std::span<const int> borrow_order)
      : engine_(engine), position_(position), ends_pass_(ends_pass), borrow_order_(borrow_order) {}

  Engine& engine_;
  RoundPosition position_;
  bool ends_pass_;
  std::span<const int> borrow_order_;
  size_t borrowed_ = 0;
};

// A number of micro-batches, and the function that the model runs on each.
struct Pass {
  int64_t micro_batches = 1;
  std::span<const int> borrow_order;
  std::function<void(Round&)> compute;
  uint64_t rounding_key = 0;  // Seeds the rounding of bf16 gradients. Use a new one for each step.
};

struct PassResult {
  std::vector<float> loss_sums;  // By micro-batch.
  double gradient_norm = 0;

  double loss_sum() const { return std::accumulate(loss_sums.begin(), loss_sums.end(), 0.0); }
  bool finite() const { return std::isfinite(gradient_norm) && std::isfinite(loss_sum()); }
};

// ZeRO stages 0 to 3. Every rank makes the same calls and gets the same results.
class Engine {
 public:
  struct Buffers {
    Buffers(Arena& arena, const Sharding& sharding);
    WeightStore::Buffers weights;
    GradientReducer::Buffers gradients;
    StateStore::Buffers state;
    Tensor statistics;  // Each grain's sum of squares, their total, and each micro-batch's loss.
  };

  // The moments start at zero. Fill the weights through held_slices() and frozen_slices(), then call
  // publish_weights().
  Engine(Device& device, Communicator& communicator, const ModelLayout& layout, const EngineOptions& options,
         Arena& arena, Trace* trace = nullptr);

  Stream& stream() const { return *streams_.compute; }
  Streams& streams() { return streams_; }
  const Sharding& sharding() const { return sharding_; }

  // The slices in Sharding::held and in Sharding::owned. Access them on stream(), until the next apply().
  std::vector<StateSlice> held_slices() const { return slices_in(&Sharding::held); }
  std::vector<StateSlice> owned_slices() const { return slices_in(&Sharding::owned); }
  // The same for the frozen weights. Their indices are into ModelLayout::frozen_parameters().
  std::vector<StateSlice> frozen_slices() const { return frozen_slices_in(&Sharding::held); }
  std::vector<StateSlice> owned_frozen_slices() const { return frozen_slices_in(&Sharding::owned); }
  // Both are collective. Call them before and after changing the weights of a model that has been in use.
  void reclaim_weights();
  void publish_weights();

  // Broadcasts rank 0's values of the unit's trained parameters. No gradients may be pending.
  void assign_weights(int unit, std::span<const Tensor> values);
  // Borrows the trained segment outside a pass. See WeightStore::borrow.
  Tensor borrow(int unit, std::optional<int> next) { return weights_.borrow(unit, next)[trained_segment]; }

  // Computes a whole step's gradients, and discards any earlier ones. This is the step's only host sync.
  PassResult accumulate_gradients(const Pass& pass);

  // For callers that do not know ahead how many micro-batches a step has. The gradient type must be fp32.
  void add_gradients(const Pass& pass);
  // Adds one micro-batch from each rank: a vector, or an absent tensor, for each trained parameter of the
  // unit. With `seem_last`, stages 0 and 1 start to reduce, but more gradients may still follow.
  void add_gradients(int unit, std::span<const Tensor> gradients, float scale, bool seem_last);
  bool has_gradients() const { return !gradients_.empty(); }
  double gradient_norm();
  void discard_gradients();

  // Clips the gradients, runs AdamW and discards them. Their values stay readable until new ones arrive. With
  // EngineOptions::overlaps_update, the next pass may start on the units that are done.
  void apply(std::span<const AdamW> by_parameter, double norm_limit);
  const UpdateCounts& counts() const { return counts_; }
  void set_counts(UpdateCounts counts) { counts_ = std::move(counts); }

  // A pass without gradients, of at most pass_capacity() micro-batches.
  PassResult evaluate(const Pass& pass);
  // As evaluate(), for a caller that downloads its own results. Its only collectives are stage 3's gathers.
  void run_forward(const Pass& pass) { run_rounds(pass, false); }
  int64_t pass_capacity() const { return losses_.elements(); }

  // Waits until the streams are idle. Call it before destroying the engine, or other ranks may hang.
  void finish() const;

 private:
  friend Round;
  using ShardRange = Range (Sharding::*)(int unit, size_t segment) const;

  // `state` starts at range.begin.
  void append_slices(int unit, Range range, const StateVectors& state, std::vector<StateSlice>& slices) const;
  std::vector<StateSlice> slices_in(ShardRange range) const;
  std::vector<StateSlice> frozen_slices_in(ShardRange range) const;
  void run_rounds(const Pass& pass, bool ends_step);
  void share_which_have_gradients();
  PassResult sum_statistics(int64_t micro_batches);
  void sum_grain_squares(int unit);
  PassResult read_result(int64_t micro_batches);

  Sharding sharding_;
  Buffers buffers_;
  Streams streams_;
  WeightStore weights_;
  GradientReducer gradients_;
  StateStore state_;
  Tensor grain_squares_;
  Tensor total_squares_;
  Tensor losses_;
  UpdateCounts counts_;
  std::string has_gradient_;  // By parameter, '0' or '1'.
  std::optional<double> gradient_norm_;
};

}  // namespace zrun
