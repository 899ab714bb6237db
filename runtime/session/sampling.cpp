// Session::sample.

#include "core/random.h"
#include "runtime/session/session.h"
#include "runtime/session/shared_lists.h"

namespace zrun {

op::TokenFilter token_filter(double temperature, int64_t top_k, double top_p) {
  // This inverse temperature leaves weight on the largest logits alone.
  constexpr float sharpest = std::numeric_limits<float>::max();
  if (temperature == 0) return {sharpest};
  return {static_cast<float>(std::min<double>(1 / temperature, sharpest)), top_k,
          std::max(static_cast<float>(top_p), std::numeric_limits<float>::min())};
}

std::vector<std::vector<int32_t>> Session::sample(SamplingRequest request) {
  JobControl& job = hardware_.job();
  if (request.is_random) {
    request.settings.random_key = extend_key(
        random_key(engine_.sharding().options.seed, RandomPurpose::sampling, steps_), samplings_++);
  }
  // In stage 3 every forward pass gathers weights, so a rank that has finished must keep taking part.
  const auto is_needed = [&](bool has_work) {
    if (!engine_.sharding().shards_weights()) return has_work;
    return std::ranges::count(job.exchange(has_work ? "more" : ""), "more") > 0;
  };
  const auto draw = [&](const SamplingStep& step) {
    std::vector<int32_t> tokens;
    engine_.run_forward({job.ranks(), decoder().evaluation_order(),
                         [&](Round& round) { tokens = decoder().draw_tokens(round, step, request.filter); }});
    return tokens;
  };

  // Rank r of W takes the batches r, r + W and so on.
  const int64_t size = request.batch_size;
  const int64_t count = std::ssize(request.prompts);
  std::vector<std::vector<int32_t>> responses(count);
  for (int64_t first = job.rank() * size; first < count; first += job.ranks() * size) {
    Sampler sampler(request.prompts.subspan(first, std::min(size, count - first)), first, request.settings);
    while (!sampler.done() && is_needed(true)) {
      sampler.accept(draw(sampler.next_step()));
      if (request.on_tokens) request.on_tokens(sampler.responses());
    }
    std::ranges::copy(sampler.responses(), responses.begin() + first);
  }
  while (is_needed(false)) draw({});
  share_lists(responses, job);
  return responses;
}

}  // namespace zrun
