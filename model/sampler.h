#pragma once

#include <optional>

#include "compute/operations.h"
#include "model/micro_batch.h"

namespace zrun {

// A forward pass that draws a token for each of batch.target_rows.
struct SamplingStep {
  MicroBatch batch;  // Without targets.
  std::vector<int32_t> draws;
  // Set in a prefill step: the samples are prompts, which go into the KV cache from this row on.
  std::optional<int64_t> first_cache_row;
  // Filled in a decode step: each token is the newest one of a response.
  std::vector<CacheRows> cache_rows;
};

struct SamplerSettings {
  int64_t step_tokens = 0;  // The most tokens in one forward pass.
  int64_t max_new_tokens = 0;
  std::vector<int32_t> stop_tokens;
  std::optional<uint64_t> random_key;  // Without one every draw is 0, so the first of equal tokens wins.
};

// Plans the prefill and decode steps for a batch of prompts that share the KV cache. Adjacent equal prompts
// are computed and cached once, and a finished response leaves the batch.
class Sampler {
 public:
  // The prompts and settings must outlive it. A prompt's draws depend on its number, from `first_number` on.
  Sampler(std::span<const std::vector<int32_t>> prompts, int64_t first_number,
          const SamplerSettings& settings);

  bool done() const { return started_ == prompts_.size() && unfinished_.empty(); }
  // Call these two alternately until done(). A negative token ends its response.
  SamplingStep next_step();
  void accept(std::span<const int32_t> tokens);

  const std::vector<std::vector<int32_t>>& responses() const { return responses_; }

 private:
  SamplingStep start_prompts();
  SamplingStep extend_responses();
  // Draws the sequence's next token from the logits of the step's last token so far.
  void add_draw(SamplingStep& step, size_t sequence);

  std::span<const std::vector<int32_t>> prompts_;
  int64_t first_number_;
  const SamplerSettings& settings_;
  std::vector<std::vector<int32_t>> responses_;
  std::vector<CacheRows> cache_rows_;
  int32_t prompt_rows_ = 0;  // Where the next prompt goes in the cache.
  size_t started_ = 0;
  std::vector<size_t> drawing_;  // The sequences of the step that is under way.
  std::vector<size_t> unfinished_;
};

}  // namespace zrun
