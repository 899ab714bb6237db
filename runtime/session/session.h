#pragma once

#include <optional>

#include "checkpoint/folder_writer.h"
#include "model/decoder.h"
#include "runtime/session/hardware/hardware.h"
#include "runtime/session/inputs/weight_source.h"
#include "runtime/session/objective.h"

namespace zrun {

struct ReplicaOptions {
  EngineOptions engine;
  DecoderOptions decoder;
};

// What a rank's Session will allocate. This allocates nothing itself.
MemoryPlan plan_memory(const DecoderSpec& spec, const DecoderParameters& parameters,
                       const ReplicaOptions& options, int rank, int ranks);

struct SamplingRequest {
  std::span<const std::vector<int32_t>> prompts;
  int64_t batch_size = 1;  // The responses that one rank generates at a time.
  SamplerSettings settings;
  op::TokenFilter filter;
  bool is_random = false;  // Draws with the session's next key, instead of the one in `settings`.
  // Optional. Called after each new token, with the responses of the batch that this rank is generating.
  std::function<void(const std::vector<std::vector<int32_t>>&)> on_tokens;
};

// A temperature of 0 gives greedy decoding.
op::TokenFilter token_filter(double temperature, int64_t top_k, double top_p);

// One rank's share of a model in training: its memory, its ZeRO engine, its decoder and its counters. The
// trainer, the probe and the public classes all train through this class.
//
// The constructors allocate, and are not collective. Every call that is not const is collective. The hardware
// and the model or layout must outlive the session.
class Session {
 public:
  // For one of zrun's decoders. The hardware must have mapped the plan's shared memory. Call open() next.
  Session(const Hardware& hardware, const BaseModel& model, const ReplicaOptions& options,
          Trace* trace = nullptr);
  // For a model that zrun knows only by its shapes. The caller gives engine() its weights and gradients.
  Session(const Hardware& hardware, const ModelLayout& layout, const EngineOptions& options);

  // Loads or draws the first weights, or loads the source's checkpoint.
  void open(const WeightSource& source);
  // Replaces the trained weights, the optimizer state and the counters.
  void load(SavedState& checkpoint);
  // Replaces only the trained weights, so the checkpoint needs no optimizer state.
  void load_trained_weights(SavedState& checkpoint);

  // The sum of the cross-entropies in each of these micro-batches, of which there are at most
  // pass_capacity().
  std::vector<float> forward(const Objective& objective, Range micro_batches);
  // The log-probability of every target token, by micro-batch.
  std::vector<std::vector<float>> log_probs(const Objective& objective);
  // Computes a whole step's gradient, and returns its norm and the losses.
  PassResult forward_backward(const Objective& objective);
  // Adds to the step's gradient, for a caller that does not know the whole batch in advance.
  void backward(const Objective& objective);

  // Clips the gradient and updates the weights. If a save is under way, call its release_state() first.
  void step(std::span<const AdamW> by_parameter, double norm_limit);
  // Discards the gradient, but counts the step.
  void skip_step();

  // A response to each prompt, on every rank.
  std::vector<std::vector<int32_t>> sample(SamplingRequest request);

  // This rank's part of the present state, which another thread may read until the next update. Not
  // collective.
  RankState state_view();
  // A manifest with the tensors and the counters, and no files.
  proto::Manifest describe_state() const;

  const Hardware& hardware() const { return hardware_; }
  const Arena& arena() const { return arena_; }
  Engine& engine() { return engine_; }
  const Engine& engine() const { return engine_; }
  const ModelLayout& layout() const { return *engine_.sharding().layout; }
  int64_t steps() const { return steps_; }
  int64_t pass_capacity() const { return engine_.pass_capacity(); }

 private:
  const Decoder& decoder() const;
  uint64_t step_key(RandomPurpose purpose) const;
  void read_checkpoint(SavedState& checkpoint);

  const Hardware& hardware_;
  Arena arena_;
  Engine engine_;
  std::optional<Decoder> decoder_;
  std::unique_ptr<Stream> save_stream_;
  std::unique_ptr<Event> updated_;
  int64_t steps_ = 0;
  int64_t samplings_ = 0;  // The calls of sample() that drew random numbers, which a resume must not repeat.
};

}  // namespace zrun
