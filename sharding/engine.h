#pragma once

#include <functional>
#include <span>

#include "sharding/gradient_reducer.h"
#include "sharding/optimizer.h"
#include "sharding/state_store.h"
#include "sharding/weight_store.h"

namespace zrun {

class Engine;

// A unit's buffers, as a model gets them.
struct UnitWeights {
  Tensor trained;
  Tensor base;  // Absent without EngineOptions::base.
};

// One rank's turn at one micro-batch: all that a model sees of the engine. A rank without a micro-batch makes
// the same calls and computes nothing, because the calls are collectives.
class Round {
 public:
  std::optional<int64_t> micro_batch() const;
  Stream& stream() const;

  // Valid until the next borrow. Borrows follow the pass's announced order.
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

// Some micro-batches, and what the model does with each.
struct Pass {
  int64_t micro_batches = 1;
  std::span<const int> borrow_order;
  std::function<void(Round&)> compute;
  uint64_t rounding_key = 0;  // For bf16 gradients; another for each step.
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
    std::optional<WeightStore::Buffers> base;
    Tensor statistics;  // Each grain's sum of squares, their total, and each micro-batch's loss.
  };

  // The moments start at zero. Fill the weights through held_slices() and base_slices(), then call
  // publish_weights().
  Engine(Device& device, Communicator& communicator, const ModelLayout& layout, const EngineOptions& options,
         Arena& arena, Trace* trace = nullptr);

  Stream& stream() const { return *streams_.compute; }
  Streams& streams() { return streams_; }
  const Sharding& sharding() const { return sharding_; }

  // What this rank updates, and the part of that which no other rank answers for. Use them on stream().
  std::vector<StateSlice> held_slices() const;
  std::vector<StateSlice> owned_slices() const;
  // The weights of the base that this rank must fill, if there is a base.
  std::vector<StateSlice> base_slices() const;
  void publish_weights();

  // Gives every rank rank 0's values for the unit's parameters, while there are no gradients.
  void assign_weights(int unit, std::span<const Tensor> values);
  // Outside a pass. See WeightStore::borrow.
  Tensor borrow(int unit, std::optional<int> next) { return weights_.borrow(unit, next); }

  // A whole step's gradients, in place of any others. Reading the result is the only time that a step waits.
  PassResult accumulate_gradients(const Pass& pass);

  // Some of a step's gradients, for a caller that does not know them all ahead. They need fp32 sums.
  void add_gradients(const Pass& pass);
  // One micro-batch from each rank: a vector for each of the unit's parameters, or an absent one.
  void add_gradients(int unit, std::span<const Tensor> gradients, float scale, bool seem_last);
  bool has_gradients() const { return !gradients_.empty(); }
  double gradient_norm();
  void discard_gradients();

  // Clips the gradients and uses them up. Their values can be read until there are new ones.
  void apply(std::span<const AdamW> by_parameter, double norm_limit);
  const UpdateCounts& counts() const { return counts_; }
  void set_counts(UpdateCounts counts) { counts_ = std::move(counts); }

  // A pass without gradients, of at most pass_capacity() micro-batches.
  PassResult evaluate(const Pass& pass);
  // The same for a model that reads its own results. Its only collectives are the borrows of stage 3.
  void run_forward(const Pass& pass) { run_rounds(pass, false); }
  int64_t pass_capacity() const { return losses_.elements(); }

  // Returns once the streams are idle. Call it before the engine ends, or other ranks may wait for ever.
  void finish() const;

 private:
  friend Round;
  // `state` starts at range.begin.
  void append_slices(int unit, Range range, const StateVectors& state, std::vector<StateSlice>& slices) const;
  void run_rounds(const Pass& pass, bool ends_step);
  void share_which_have_gradients();
  PassResult sum_statistics(int64_t micro_batches);
  void sum_grain_squares(int unit);
  PassResult read_result(int64_t micro_batches);

  Sharding sharding_;
  std::optional<Sharding> base_sharding_;
  Buffers buffers_;
  Streams streams_;
  WeightStore weights_;
  std::optional<WeightStore> base_;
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
