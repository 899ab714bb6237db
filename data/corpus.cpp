#include "data/corpus.h"

#include <fmt/ranges.h>
#include <sys/stat.h>

#include "core/file_lock.h"
#include "data/dataset_report.h"
#include "data/readers.h"

namespace zrun {
namespace {

// Finds or makes the caches, and loads the tokenizer only if one must be made.
class CacheFinder {
 public:
  CacheFinder(const CorpusOptions& options, const Corpus::ReadProgress& progress)
      : options_(options), progress_(progress) {}

  TokenCache find(const DatasetSource& source) {
    const std::vector<Path> files = find_files(source);
    // The cache's name does not depend on the files' sizes and dates, so an edited dataset replaces its old
    // cache.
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

 private:
  TokenizerPool& tokenizers() {
    if (!tokenizers_) tokenizers_.emplace(Tokenizer(tokenizer_files()), options_.threads);
    return *tokenizers_;
  }

  const ChatModel& chat_model() {
    if (chat_model_) return *chat_model_;
    ChatModel model = ChatModel::read(options_.model_folder);
    model.templates.special_tokens = tokenizer_files().named_tokens;
    return chat_model_.emplace(std::move(model));
  }

  const TokenizerFiles& tokenizer_files() {
    if (tokenizer_files_) return *tokenizer_files_;
    tokenizer_files_ = TokenizerFiles::read(options_.model_folder, options_.token_changes);
    return *tokenizer_files_;
  }

  std::string describe_settings(const DatasetSource& source) {
    const RowLimits& limits = options_.limits;
    return fmt::format("{} {:?} {:?} {:?} {:?} {} {:?} {} {} {} {} {} {} {} {} {}", data_rules,
                       std::filesystem::absolute(source.path).lexically_normal().string(), source.subset,
                       source.revision, source.split.text, source.data_files, source.describe_rows(),
                       static_cast<int>(source.type), source.format ? static_cast<int>(*source.format) : -1,
                       limits.vocabulary, limits.longest_row, static_cast<int>(limits.excess_length),
                       source.train_on_inputs, source.allow_dropped,
                       source.type == RowType::tokenized ? "" : to_hex(tokenizer_files().sha256()),
                       source.type == RowType::chat ? source.chat.describe() + chat_model().describe() : "");
  }

  // Uses file metadata, because hashing a large corpus would delay every start. That includes ctime, which
  // changes even when a copy preserves mtime.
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
                        source.type == RowType::chat ? &chat_model() : nullptr,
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
  std::optional<ChatModel> chat_model_;
  std::optional<TokenizerPool> tokenizers_;
};

}  // namespace

Corpus::Corpus(const CorpusOptions& options, const ReadProgress& progress) {
  expect(!options.sources.empty(), "a dataset");
  CacheFinder finder(options, progress);
  for (const DatasetSource& source : options.sources) {
    const TokenCache& cache = caches_.emplace_back(finder.find(source));
    require_enough_kept(source, cache.report());
    summaries_.push_back(summarize(source, cache.report()));
    if (missing_stop_token_.empty()) missing_stop_token_ = explain_missing_stop(source, cache.report());
    ends_.push_back((ends_.empty() ? 0 : ends_.back()) + cache.header().samples);
  }
}

void Corpus::append(const Corpus& other) {
  for (const TokenCache& cache : other.caches_) {
    ends_.push_back(size() + caches_.emplace_back(cache).header().samples);
  }
}

std::pair<const TokenCache&, int64_t> Corpus::locate(int64_t index) const {
  const auto part = std::ranges::upper_bound(ends_, index) - ends_.begin();
  return {caches_.at(part), index - (part == 0 ? 0 : ends_[part - 1])};
}

CachedSample Corpus::sample(int64_t index) const {
  const auto [cache, index_in_cache] = locate(index);
  return cache.sample(index_in_cache);
}

TokenCounts Corpus::counts(int64_t index) const {
  const auto [cache, index_in_cache] = locate(index);
  return cache.counts(index_in_cache);
}

std::string Corpus::sha256() const {
  Sha256 hash;
  for (const TokenCache& cache : caches_) {
    hash.update(std::as_bytes(std::span(cache.header().content_sha256)));
  }
  return hash.finish();
}

}  // namespace zrun
