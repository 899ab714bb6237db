#include "runtime/train/evaluation/sample_generator.h"

#include <fmt/ranges.h>

#include "core/random.h"
#include "data/tokenizer/tokenizer_definition.h"
#include "runtime/session/inputs/tokenizer_companions.h"

namespace zrun {

SampleGenerator::SampleGenerator(const RunSetup& setup, bool shows, Notify notify)
    : config_(setup.config), notify_(std::move(notify)) {
  const GenerationSection& keys = config_.generation;
  const int64_t sequence_len = config_.data.sequence_len;
  const SmallFiles files = prompting_files(setup.model);
  const TokenizerFolder folder{setup.model.folder, &files};
  settings_ = {sequence_len, keys.max_new_tokens, stop_token_ids(folder)};
  const SampleSet samples = validation_set(setup);
  for (int64_t position = 0; position < std::min(keys.samples, samples.size); ++position) {
    std::vector<int32_t> tokens = samples.batch({position, position + 1}).micro_batch(0).tokens;
    const auto share = static_cast<int64_t>(keys.prompt_ratio * static_cast<double>(tokens.size()));
    tokens.resize(std::clamp<int64_t>(share, 1, sequence_len - 1));
    settings_.max_new_tokens = std::min(settings_.max_new_tokens, sequence_len - std::ssize(tokens));
    prompts_.push_back(std::move(tokens));
  }
  if (settings_.max_new_tokens < keys.max_new_tokens) {
    notify_(note("sequence_len leaves room for only {} in each generated sample",
                 format_count(settings_.max_new_tokens, "new token")));
  }
  try {
    if (shows) detokenizer_.emplace(TokenizerFiles::of(TokenizerDefinition(folder)));
  } catch (const InputError&) {
    notify_(note(
        "generated samples are shown as token ids, because the model has no tokenizer that zrun can read"));
  }
}

std::string SampleGenerator::text_of(std::span<const int32_t> tokens, bool continues_text) const {
  if (!detokenizer_) return fmt::format("{}", tokens);
  return printable_line(detokenizer_->decode(tokens, continues_text));
}

void SampleGenerator::generate(Session& session) const {
  const GenerationSection& keys = config_.generation;
  const double temperature = keys.do_sample ? keys.temperature : 0;
  SamplingRequest request{.prompts = prompts_,
                          .settings = settings_,
                          .filter = token_filter(temperature, keys.top_k, keys.top_p)};
  // The session's own keys come from a counter, which checkpoints would record.
  if (temperature > 0) {
    request.settings.random_key = random_key(config_.seed, RandomPurpose::sampling, session.steps());
  }
  const std::vector<std::vector<int32_t>> responses = session.sample(std::move(request));
  for (size_t index = 0; index < responses.size(); ++index) {
    notify_(fmt::format("sample {} at step {}\n  prompt:    {}\n  generated: {}", index + 1, session.steps(),
                        text_of(prompts_[index], false), text_of(responses[index], true)));
  }
}

}  // namespace zrun
