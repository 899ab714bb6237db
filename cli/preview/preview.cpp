#include "cli/preview/preview.h"

#include <fmt/ranges.h>

#include "core/text.h"
#include "data/tokenizer/tokenizer.h"
#include "runtime/session/inputs/vocabulary.h"
#include "runtime/train/setup/run_setup.h"

namespace zrun {
namespace {

// Without colours, brackets mark the trained tokens, unless all tokens are trained.
std::string describe_sample(int64_t index, Sample sample, const Tokenizer& tokenizer, bool coloured) {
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
  return fmt::format("--- sample {}: {}, {} trained\n{}\n", index + 1,
                     format_count(std::ssize(sample.tokens), "token"),
                     format_count(std::ssize(sample.labels) - ignored), text);
}

}  // namespace

void preview(const Config& config, PreviewFormat format, std::optional<int64_t> limit, const Console& console,
             const std::function<void(std::string_view)>& write) {
  Feedback feedback(console);
  config.show_messages(feedback.notify);
  TunedModel model(ModelOrigin::find(config.model.base_model, feedback).folder(), config.model.weight_type());
  settle_vocabulary(config, model, feedback.notify);
  DatasetCommits commits;
  DataSection data = config.data;
  if (data.streaming) {
    const ShardCache shards(config, commits, feedback);
    feedback.notify(note("showing the first of {}", format_count(shards.size(), "streamed shard")));
    data = shards.fetch(shards.shard_at(0));
  }
  const Corpus corpus = load_corpus(data, model, commits, feedback);
  for (const std::string& summary : corpus.summaries()) feedback.notify(summary);
  if (!corpus.missing_stop_token().empty()) {
    feedback.notify(warning("training would stop with this error: {}", corpus.missing_stop_token()));
  }

  std::optional<Tokenizer> tokenizer;
  try {
    if (format != PreviewFormat::json_lines) {
      tokenizer.emplace(TokenizerFiles::read(model.folder, model.token_changes));
    }
  } catch (const InputError&) {
    feedback.notify(note("showing token ids, because the model has no tokenizer that zrun can read"));
  }
  for (int64_t index = 0; index < std::min(corpus.size(), limit.value_or(corpus.size())); ++index) {
    const CachedSample stored = corpus.sample(index);
    const Sample sample = stored.view();
    write(tokenizer ? describe_sample(index, sample, *tokenizer, format == PreviewFormat::coloured_text)
                    : fmt::format("{{\"input_ids\": {}, \"labels\": {}}}\n", sample.tokens, sample.labels));
  }
}

}  // namespace zrun
