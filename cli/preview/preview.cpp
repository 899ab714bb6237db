#include "cli/preview/preview.h"

#include <fmt/ranges.h>

#include "core/text.h"
#include "data/tokenizer/tokenizer.h"
#include "runtime/session/inputs/tokenizer_companions.h"
#include "runtime/train/setup/run_setup.h"

namespace zrun {
namespace {

// Without colours, a sample that is trained throughout needs no marks.
std::string describe_sample(int64_t row, Sample sample, const Tokenizer& tokenizer, bool coloured) {
  const int64_t ignored = std::ranges::count(sample.labels, ignored_label);
  std::string text;
  for (size_t next = 0; next < sample.tokens.size();) {
    const bool trained = sample.labels[next] != ignored_label;
    std::string run;
    for (; next < sample.tokens.size() && (sample.labels[next] != ignored_label) == trained; ++next) {
      run += tokenizer.spelling(sample.tokens[next]);
    }
    if (trained && coloured) {
      text += fmt::format("\x1b[1;32m{}\x1b[0m", printable(run));
    } else {
      text += trained && ignored > 0 ? fmt::format("⟦{}⟧", printable(run)) : printable(run);
    }
  }
  return fmt::format("--- sample {}: {}, {} trained\n{}\n", row + 1,
                     format_count(std::ssize(sample.tokens), "token"),
                     format_count(std::ssize(sample.labels) - ignored), text);
}

}  // namespace

void preview(const Config& config, PreviewFormat format, const Console& console,
             const std::function<void(std::string_view)>& write) {
  Feedback feedback(console);
  const BaseModel model(ModelOrigin::find(config.model.base_model, feedback).folder(),
                        config.model.weight_type());
  refuse_other_special_tokens(config, model.folder);
  DatasetCommits commits;
  const Corpus corpus = load_corpus(config, model, commits, feedback);
  for (const std::string& summary : corpus.summaries()) feedback.notify(summary);
  if (!corpus.missing_stop_token().empty()) {
    feedback.notify(warning("a run would stop at {}", corpus.missing_stop_token()));
  }

  std::optional<Tokenizer> tokenizer;
  try {
    if (format != PreviewFormat::json_lines) tokenizer.emplace(TokenizerFiles::read(model.folder));
  } catch (const InputError&) {
    feedback.notify(note("showing ids, because the model has no tokenizer that zrun can read"));
  }
  for (int64_t row = 0; row < corpus.size(); ++row) {
    const CachedSample stored = corpus.sample(row);
    const Sample sample = stored.view();
    write(tokenizer ? describe_sample(row, sample, *tokenizer, format == PreviewFormat::coloured_text)
                    : fmt::format("{{\"input_ids\": {}, \"labels\": {}}}\n", sample.tokens, sample.labels));
  }
}

}  // namespace zrun
