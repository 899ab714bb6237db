#include "runtime/preview.h"

#include <fmt/ranges.h>

#include "core/text.h"
#include "runtime/run_setup.h"

namespace zrun {
namespace {

std::string describe_sample(int64_t row, Sample sample, const Tokenizer& tokenizer) {
  std::string text;
  for (const int32_t token : sample.tokens) text += tokenizer.spelling(token);
  const int64_t ignored = std::ranges::count(sample.labels, ignored_label);
  return fmt::format("--- sample {}: {}, {} trained\n{}\n", row + 1,
                     format_count(std::ssize(sample.tokens), "token"),
                     format_count(std::ssize(sample.labels) - ignored), printable(text));
}

}  // namespace

void preview(const Config& config, PreviewFormat format, const Console& console,
             const std::function<void(std::string_view)>& write) {
  ProgressDisplay display(console);
  const BaseModel model(ModelOrigin::find(config.base_model, display).folder(), config.weight_type());
  const Corpus corpus = load_corpus(config, model, display);
  for (const std::string& summary : corpus.summaries()) display.say(summary);

  std::optional<Tokenizer> tokenizer;
  try {
    if (format == PreviewFormat::text) tokenizer.emplace(TokenizerFiles::read(model.folder));
  } catch (const InputError&) {
    display.say("note: showing ids, because the model has no tokenizer that zrun can read");
  }
  for (int64_t row = 0; row < corpus.size(); ++row) {
    const Sample sample = corpus.sample(row);
    write(tokenizer ? describe_sample(row, sample, *tokenizer)
                    : fmt::format("{{\"input_ids\": {}, \"labels\": {}}}\n", sample.tokens, sample.labels));
  }
}

}  // namespace zrun
