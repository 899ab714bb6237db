#include "data/corpus.h"

#include <fmt/ranges.h>
#include <sys/stat.h>

#include "core/file_lock.h"
#include "core/text.h"
#include "data/readers.h"

namespace zrun {
namespace {

// Raise this when the same files and options would give other samples than before.
constexpr int reader_revision = 1;

// Finds or makes the caches, and loads the tokenizer only if one must be made.
class CacheFinder {
 public:
  CacheFinder(const CorpusOptions& options, const Corpus::ReadProgress& progress)
      : options_(options), progress_(progress) {}

  TokenCache find(const DatasetSource& source) {
    const std::vector<Path> files = find_files(source);
    // The name leaves the files' state out, so that an edited dataset replaces its old cache.
    const std::string settings = describe_settings(source);
    const Path path = options_.cache_folder / (to_hex(sha256(settings)).substr(0, 32) + ".tokens");
    const std::string stamp = sha256(settings + describe_state(files));
    if (std::optional<TokenCache> cache = TokenCache::open(path, stamp)) return *cache;

    const FileLock lock = lock_cache(path);
    if (std::optional<TokenCache> cache = TokenCache::open(path, stamp)) return *cache;
    make(source, files, TokenCacheWriter(path, stamp, source.type != RowType::completion));
    if (std::optional<TokenCache> cache = TokenCache::open(path, stamp)) return *cache;
    throw SystemError("cannot read back {}; set dataset_prepared_path to another folder", path.string());
  }

  TokenizerPool& tokenizers() {
    if (!tokenizers_) {
      tokenizers_ = std::make_unique<TokenizerPool>(Tokenizer(tokenizer_files()), options_.threads);
    }
    return *tokenizers_;
  }

 private:
  const TokenizerTemplates& templates() {
    if (templates_) return *templates_;
    templates_ = TokenizerTemplates::read(options_.model_folder);
    if (!options_.end_token.empty()) templates_->special_tokens["eos_token"] = options_.end_token;
    return *templates_;
  }

  const TokenizerFiles& tokenizer_files() {
    if (tokenizer_files_) return *tokenizer_files_;
    tokenizer_files_ = TokenizerFiles::read(options_.model_folder);
    if (!options_.end_token.empty()) tokenizer_files_->end_token = options_.end_token;
    return *tokenizer_files_;
  }

  std::string describe_settings(const DatasetSource& source) {
    const RowLimits& limits = options_.limits;
    return fmt::format("{} {:?} {:?} {:?} {:?} {} {:?} {} {} {} {} {} {} {} {}", reader_revision,
                       std::filesystem::absolute(source.path).lexically_normal().string(), source.subset,
                       source.revision, source.split.text, source.data_files, source.text_field,
                       static_cast<int>(source.type), source.format ? static_cast<int>(*source.format) : -1,
                       limits.vocabulary, limits.longest_row, static_cast<int>(limits.excess_length),
                       source.train_on_inputs,
                       source.type == RowType::tokenized ? "" : to_hex(tokenizer_files().sha256()),
                       source.type == RowType::chat ? source.chat.describe() + templates().describe() : "");
  }

  // Hashing a large corpus would delay every start. The change time also moves when a copy keeps the old
  // dates.
  static std::string describe_state(const std::vector<Path>& files) {
    std::string state;
    for (const Path& file : files) {
      struct stat status{};
      ::stat(file.c_str(), &status);  // A file that cannot be read is reported when it is opened.
      state += fmt::format("{:?} {} {}.{} {}.{}\n", file.string(), status.st_size, status.st_mtim.tv_sec,
                           status.st_mtim.tv_nsec, status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
    }
    return state;
  }

  FileLock lock_cache(const Path& cache) const {
    try {
      local_files().make_folders(options_.cache_folder);
      return FileLock::wait_for(cache.string() + ".lock");
    } catch (const SystemError& error) {
      throw InputError("{}; set dataset_prepared_path to a folder for the token cache", error.what());
    }
  }

  void make(const DatasetSource& source, const std::vector<Path>& files, TokenCacheWriter&& writer) {
    int64_t unreported_tokens = 0;
    SampleReader reader(source, options_.limits, source.type == RowType::tokenized ? nullptr : &tokenizers(),
                        source.type == RowType::chat ? &templates() : nullptr,
                        [&](Sample sample, double share_read) {
                          writer.add(sample);
                          unreported_tokens += std::ssize(sample.tokens);
                          if (unreported_tokens < 256 * kibi) return;
                          unreported_tokens = 0;
                          progress_(share_read);
                        });
    writer.finish(reader.read(files));
  }

  const CorpusOptions& options_;
  const Corpus::ReadProgress& progress_;
  std::optional<TokenizerFiles> tokenizer_files_;
  std::optional<TokenizerTemplates> templates_;
  std::unique_ptr<TokenizerPool> tokenizers_;
};

std::string summarize(const DatasetSource& source, const TokenCacheHeader& header) {
  std::string line = fmt::format("{}: {}, {}", source.label(), format_count(header.rows, "row"),
                                 format_count(header.tokens, "token"));
  if (source.type == RowType::chat || source.type == RowType::alpaca) {
    line += fmt::format(", {} trained", format_count(header.counts.targets));
  }
  const auto mention = [&](int64_t rows, std::string_view fate) {
    if (rows > 0) line += fmt::format("; {} {}", format_count(rows, "row"), fate);
  };
  mention(header.counts.too_long, "dropped as longer than sequence_len");
  mention(header.counts.truncated, "cut to sequence_len");
  mention(header.counts.without_target, "dropped for having no target");
  const ChatCounts& chat = header.counts.chat;
  mention(chat.rows_without_their_calls, "with tool calls that the template leaves out");
  if (chat.empty > 0) {
    line += fmt::format("; {} with nothing to train", format_count(chat.empty, "trained turn"));
  }
  if (chat.open > 0) {
    line += fmt::format("; {} without a terminator", format_count(chat.open, "trained turn"));
  }
  if (source.type == RowType::chat && !source.chat.training_field.empty() && chat.flagged == 0) {
    line += fmt::format("; no message has the flag {}", in_quotes(source.chat.training_field));
  }
  return line;
}

std::string_view advice_for_no_rows(const DatasetSource& source, const RowCounts& counts) {
  if (counts.too_long > 0) return "raise sequence_len or set excess_length_strategy: truncate";
  if (counts.truncated > 0) return "raise sequence_len";
  if (counts.without_target > 0 && source.type == RowType::chat) {
    return "check that its messages have a role of roles_to_train, or the flag that message_field_training "
           "names";
  }
  return source.split.is_sliced() ? "check its split" : "check the file or take it out of 'datasets'";
}

std::string explain_open_turns(const DatasetSource& source, const RowCounts& counts,
                               const Tokenizer& tokenizer) {
  const auto quoted = [&](int64_t id) { return in_quotes(tokenizer.spelling(static_cast<int32_t>(id))); };
  const std::string cause = counts.truncated > 0 && counts.chat.first_closer < 0
                                ? "the turns are cut off; raise sequence_len"
                                : fmt::format(
                                      "turns are followed by {}, and the end-of-text token is {}; list the "
                                      "token that ends a turn in eot_tokens, "
                                      "or use the model's own chat template",
                                      quoted(counts.chat.first_closer), quoted(tokenizer.end_token()));
  return fmt::format(
      "{}: no trained turn ends in a trained terminator, so the model would not learn to stop: {}. If you "
      "mean it, set train_on_eos: none",
      source.label(), cause);
}

}  // namespace

Corpus::Corpus(const CorpusOptions& options, const ReadProgress& progress) {
  expect(!options.sources.empty(), "a dataset");
  CacheFinder finder(options, progress);
  for (const DatasetSource& source : options.sources) {
    const TokenCacheHeader& header = caches_.emplace_back(finder.find(source)).header();
    summaries_.push_back(summarize(source, header));
    if (header.rows == 0) {
      throw InputError("{}; nothing is left to train on, so {}", summaries_.back(),
                       advice_for_no_rows(source, header.counts));
    }
    if (const ChatCounts& ends = header.counts.chat;
        ends.open > 0 && ends.terminated == 0 && missing_terminator_.empty()) {
      missing_terminator_ = explain_open_turns(source, header.counts, finder.tokenizers().front());
    }
    ends_.push_back((ends_.empty() ? 0 : ends_.back()) + header.rows);
  }
}

std::pair<const TokenCache&, int64_t> Corpus::locate(int64_t row) const {
  const auto part = std::ranges::upper_bound(ends_, row) - ends_.begin();
  return {caches_.at(part), row - (part == 0 ? 0 : ends_[part - 1])};
}

CachedSample Corpus::sample(int64_t row) const {
  const auto [cache, own_row] = locate(row);
  return cache.sample(own_row);
}

TokenCounts Corpus::counts(int64_t row) const {
  const auto [cache, own_row] = locate(row);
  return cache.counts(own_row);
}

std::string Corpus::sha256() const {
  Sha256 hash;
  for (const TokenCache& cache : caches_) {
    hash.update(std::as_bytes(std::span(cache.header().content_sha256)));
  }
  return hash.finish();
}

}  // namespace zrun
