#include "runtime/api/model_arguments.h"

namespace zrun {
namespace {

void require_within(std::string_view name, int64_t value, int64_t least, int64_t most) {
  if (value >= least && value <= most) return;
  throw InputError("{} is from {} to {}, not {}", name, least, format_count(most), value);
}

void require_known_tokens(const detail::ModelState& model, const Tokens& tokens, std::string_view owner) {
  const int64_t vocabulary = model.shared().model->spec.vocabulary;
  for (const int32_t token : tokens) {
    if (token >= 0 && token < vocabulary) continue;
    throw InputError("{} holds the token {}, but the model's go from 0 to {}; use its tokenizer", owner,
                     token, vocabulary - 1);
  }
}

void require_prompt(const detail::ModelState& model, const Tokens& prompt, size_t index) {
  if (prompt.empty()) {
    throw InputError("prompt {} is empty, and a response needs a token before it; start it with a BOS",
                     index);
  }
  require_known_tokens(model, prompt, fmt::format("prompt {}", index));
}

}  // namespace

void require_model_options(const ModelOptions& options) {
  constexpr int64_t most_tokens = gibi;  // Rows are counted in 32 bits.
  require_within("sequence_len", options.sequence_len, 2, 16 * mebi);
  require_within("micro_batch_size", options.micro_batch_size, 1, most_tokens / options.sequence_len);
  require_within("sampling_batch_size", options.sampling_batch_size, 0, most_tokens / options.sequence_len);
  if (!options.lora) return;
  require_within("the LoRA rank", options.lora->rank, 1, 4096);
  if (!std::isfinite(options.lora->alpha) || options.lora->alpha <= 0) {
    throw InputError("the LoRA alpha must be finite and above 0, not {}", options.lora->alpha);
  }
  if (options.reinit_weights) {
    throw InputError(
        "an adapter is saved without its base, so LoRA needs the base's weights; unset reinit_weights");
  }
}

void require_sequences(const detail::ModelState& model, const std::vector<Sequence>& sequences) {
  for (size_t index = 0; index < sequences.size(); ++index) {
    const auto& [prompt, response] = sequences[index];
    require_prompt(model, prompt, index);
    require_known_tokens(model, response, fmt::format("response {}", index));
    const int64_t length = std::ssize(prompt) + std::ssize(response);
    if (length <= model.options.sequence_len) continue;
    throw InputError("sequence {} has {}, and sequence_len is {}; shorten it, or raise that", index,
                     format_count(length, "token"), format_count(model.options.sequence_len));
  }
}

void require_token_weights(const std::vector<Sequence>& sequences, const TokenValues& weights) {
  if (weights.size() != sequences.size()) {
    throw InputError("backward has {}, but weights for {}", format_count(std::ssize(sequences), "sequence"),
                     weights.size());
  }
  for (size_t index = 0; index < weights.size(); ++index) {
    const std::vector<float>& own = weights[index];
    if (own.size() != sequences[index].response.size()) {
      throw InputError("response {} has {}, but {}; give one for each, and none for the prompt", index,
                       format_count(std::ssize(sequences[index].response), "token"),
                       format_count(std::ssize(own), "weight"));
    }
    const auto bad = std::ranges::find_if(own, [](float weight) { return !std::isfinite(weight); });
    if (bad == own.end()) continue;
    throw InputError("weight {} of response {} is {}, and must be finite", bad - own.begin(), index, *bad);
  }
}

void require_sampling(const detail::ModelState& model, const std::vector<Tokens>& prompts,
                      const SampleOptions& options) {
  const int64_t longest = model.options.sequence_len;
  if (model.options.sampling_batch_size == 0) {
    throw InputError("this model has no KV cache to sample with; set sampling_batch_size above 0");
  }
  if (options.max_new_tokens < 1) {
    throw InputError("max_new_tokens must be at least 1, not {}", options.max_new_tokens);
  }
  if (!std::isfinite(options.temperature) || options.temperature < 0) {
    throw InputError("temperature must be finite and at least 0, not {}", options.temperature);
  }
  if (options.top_k < 0) throw InputError("top_k is a number of tokens, or 0 for all; not {}", options.top_k);
  if (std::isnan(options.top_p) || options.top_p <= 0 || options.top_p > 1) {
    throw InputError("top_p must be above 0 and at most 1, not {}", options.top_p);
  }
  if (options.stop_tokens) require_known_tokens(model, *options.stop_tokens, "stop_tokens");
  for (size_t index = 0; index < prompts.size(); ++index) {
    require_prompt(model, prompts[index], index);
    if (options.max_new_tokens <= longest - std::ssize(prompts[index])) continue;
    throw InputError(
        "prompt {} has {} and max_new_tokens is {}, but sequence_len is {}; lower either, or raise that",
        index, format_count(std::ssize(prompts[index]), "token"), format_count(options.max_new_tokens),
        format_count(longest));
  }
}

}  // namespace zrun
