#include "model/sampler.h"

#include <utility>

namespace zrun {

// The KV cache starts with max_new_tokens rows for each response, and the prompts follow.
Sampler::Sampler(std::span<const std::vector<int32_t>> prompts, int64_t first_number,
                 const SamplerSettings& settings)
    : prompts_(prompts),
      first_number_(first_number),
      settings_(settings),
      responses_(prompts.size()),
      cache_rows_(prompts.size()) {
  for (CacheRows& rows : cache_rows_) {
    rows.response_begin = rows.response_end = prompt_rows_;
    prompt_rows_ += static_cast<int32_t>(settings.max_new_tokens);
  }
}

SamplingStep Sampler::next_step() {
  expect(!done() && drawing_.empty(), "next_step() and accept() to alternate");
  return started_ < prompts_.size() ? start_prompts() : extend_responses();
}

void Sampler::add_draw(SamplingStep& step, size_t sequence) {
  uint32_t bits = 0;
  if (settings_.random_key) {
    const uint64_t key = mix64(extend_key(*settings_.random_key, first_number_ + sequence));
    bits = random_bits(key, static_cast<uint32_t>(responses_[sequence].size())).first;
  }
  step.draws.push_back(static_cast<int32_t>(bits >> 1));
  step.batch.target_rows.push_back(static_cast<int32_t>(step.batch.tokens.size() - 1));
  drawing_.push_back(sequence);
}

SamplingStep Sampler::start_prompts() {
  SamplingStep step{.first_cache_row = prompt_rows_};
  for (; started_ < prompts_.size(); ++started_) {
    const std::vector<int32_t>& prompt = prompts_[started_];
    if (step.batch.empty() || prompt != prompts_[started_ - 1]) {
      if (std::ssize(step.batch.tokens) + std::ssize(prompt) > settings_.step_tokens) break;
      step.batch.add_sample(prompt, std::vector(prompt.size(), -1));
      prompt_rows_ += static_cast<int32_t>(prompt.size());
    }
    cache_rows_[started_].prompt_begin = prompt_rows_ - static_cast<int32_t>(prompt.size());
    cache_rows_[started_].prompt_end = prompt_rows_;
    add_draw(step, started_);
  }
  expect(!step.batch.empty(), "a prompt that fits a forward pass");
  return step;
}

SamplingStep Sampler::extend_responses() {
  SamplingStep step;
  for (const size_t sequence : std::exchange(unfinished_, {})) {
    const std::vector<int32_t>& response = responses_[sequence];
    step.batch.tokens.push_back(response.back());
    step.batch.positions.push_back(static_cast<int32_t>(prompts_[sequence].size() + response.size() - 1));
    ++cache_rows_[sequence].response_end;
    step.cache_rows.push_back(cache_rows_[sequence]);
    add_draw(step, sequence);
  }
  return step;
}

void Sampler::accept(std::span<const int32_t> tokens) {
  expect(tokens.size() == drawing_.size(), "a token for each draw");
  for (size_t index = 0; index < tokens.size(); ++index) {
    std::vector<int32_t>& response = responses_[drawing_[index]];
    const int32_t token = response.emplace_back(tokens[index]);
    const bool ends = token < 0 || std::ssize(response) == settings_.max_new_tokens ||
                      std::ranges::count(settings_.stop_tokens, token) > 0;
    if (!ends) unfinished_.push_back(drawing_[index]);
  }
  drawing_.clear();
}

}  // namespace zrun
