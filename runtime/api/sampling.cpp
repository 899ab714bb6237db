// Model's sampling.

#include "comm/every_rank.h"
#include "runtime/api/model_arguments.h"
#include "runtime/api/shared_lists.h"

namespace zrun {
namespace {

op::TokenFilter filter_for(const SampleOptions& options) {
  // That leaves weight on the largest logits alone.
  constexpr float sharpest = std::numeric_limits<float>::max();
  if (options.temperature == 0) return {sharpest};
  return {static_cast<float>(std::min<double>(1 / options.temperature, sharpest)), options.top_k,
          std::max(static_cast<float>(options.top_p), std::numeric_limits<float>::min())};
}

void agree_on_prompts(const detail::ModelState& model, const std::vector<Tokens>& prompts,
                      const SampleOptions& options) {
  std::string arguments;
  on_every_rank(model.ranks(), [&] {
    model.optimizer->state().require_all_weights();
    require_sampling(model, prompts, options);
    arguments = fmt::format("{} {} {} {} ", options.max_new_tokens, options.temperature, options.top_k,
                            options.top_p);
    append_list(arguments, options.stop_tokens.value_or(model.stop_tokens));
    for (const Tokens& prompt : prompts) append_list(arguments, prompt);
  });
  require_same_arguments("sample", arguments, model.ranks());
}

// Forward passes, each on a rank's own step. They are collective only where ranks borrow weights from each
// other, and a rank that has no step left must then go on lending until none has.
class SamplingPasses {
 public:
  SamplingPasses(const detail::ModelState& model, op::TokenFilter filter)
      : engine_(model.optimizer->state().enter()),
        decoder_(model.replica->decoder),
        ranks_(model.ranks()),
        filter_(filter) {}

  std::vector<int32_t> draw(const SamplingStep& step) {
    meet(true);
    return run(step);
  }

  void finish() {
    while (meet(false)) run({});
  }

 private:
  // Whether this rank is needed for another pass.
  bool meet(bool has_step) {
    if (!engine_.sharding().shards_weights()) return has_step;
    return std::ranges::count(ranks_.exchange(has_step ? "more" : ""), "more") > 0;
  }

  std::vector<int32_t> run(const SamplingStep& step) {
    std::vector<int32_t> tokens;
    engine_.run_forward({ranks_.ranks(), decoder_.evaluation_order(),
                         [&](Round& round) { tokens = decoder_.draw_tokens(round, step, filter_); }});
    return tokens;
  }

  Engine& engine_;
  const Decoder& decoder_;
  Communicator& ranks_;
  op::TokenFilter filter_;
};

// Rank r of W takes the batches r, r + W and so on, and leaves the other responses empty.
std::vector<Tokens> sample_own_batches(const detail::ModelState& model, std::span<const Tokens> prompts,
                                       const SamplerSettings& settings, op::TokenFilter filter) {
  const int64_t size = model.options.sampling_batch_size;
  const int64_t count = std::ssize(prompts);
  std::vector<Tokens> responses(count);
  SamplingPasses passes(model, filter);
  for (int64_t first = model.ranks().rank() * size; first < count; first += model.ranks().ranks() * size) {
    Sampler sampler(prompts.subspan(first, std::min(size, count - first)), first, settings);
    while (!sampler.done()) sampler.accept(passes.draw(sampler.next_step()));
    std::ranges::copy(sampler.responses(), responses.begin() + first);
  }
  passes.finish();
  return responses;
}

}  // namespace

std::vector<Sequence> Model::sample(const std::vector<Tokens>& prompts, const SampleOptions& options) {
  agree_on_prompts(*state_, prompts, options);
  SamplerSettings settings{state_->micro_batch_tokens(), options.max_new_tokens,
                           options.stop_tokens.value_or(state_->stop_tokens)};
  if (options.temperature > 0) {
    detail::OptimizerState& run = optimizer().state();
    settings.random_key = extend_key(
        random_key(state_->options.optimizer.seed, RandomPurpose::sampling, run.steps), run.samplings++);
    run.saved_path_and_digest.reset();
  }
  std::vector<Tokens> responses = sample_own_batches(*state_, prompts, settings, filter_for(options));
  share_lists(responses, state_->ranks());

  std::vector<Sequence> sequences;
  for (size_t index = 0; index < prompts.size(); ++index) {
    if (responses[index].back() < 0) {
      throw SharedError(
          ExitStatus::failed,
          fmt::format("the logits after prompt {} are not finite, so the weights have diverged; "
                      "load an earlier checkpoint, and lower the learning rate",
                      index));
    }
    sequences.push_back({prompts[index], std::move(responses[index])});
  }
  return sequences;
}

}  // namespace zrun
