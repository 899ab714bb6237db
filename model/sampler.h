#pragma once

#include <optional>

#include "compute/operations.h"
#include "model/micro_batch.h"

namespace zrun {

// A forward pass that draws a token for each of batch.target_rows.
struct SamplingStep {
  MicroBatch batch;  // Without targets.
  std::vector<int32_t> draws;
  // Either the samples are prompts, which go into the cache from this row on...
  std::optional<int64_t> first_cache_row;
  // ...or each token is the newest of a response.
  std::vector<CacheRows> cache_rows;
};

struct SamplerSettings {
  int64_t step_tokens = 0;  // The most in one forward pass.
  int64_t max_new_tokens = 0;
  std::vector<int32_t> stop_tokens;
  std::optional<uint64_t> random_key;  // Without one every draw is 0, so the first of equal tokens wins.
};

// Decides what each forward pass computes while some prompts, which share the KV cache, get their responses.
// Equal prompts that are neighbours are computed and cached once, and a response that has ended drops out.
class Sampler {
 public:
  // The prompts and settings must outlive it. A prompt's draws depend on its number, from `first_number` on.
  Sampler(std::span<const std::vector<int32_t>> prompts, int64_t first_number,
          const SamplerSettings& settings);

  bool done() const { return started_ == prompts_.size() && unfinished_.empty(); }
  // Until it is done, these two take turns. A negative token ends its response.
  SamplingStep next_step();
  void accept(std::span<const int32_t> tokens);

  const std::vector<std::vector<int32_t>>& responses() const { return responses_; }

 private:
  SamplingStep start_prompts();
  SamplingStep extend_responses();
  // From the step's latest token.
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
