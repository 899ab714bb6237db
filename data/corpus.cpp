#include "data/corpus.h"

#include <sys/stat.h>

#include "core/file_lock.h"
#include "core/text.h"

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
    make(source, files, TokenCacheWriter(path, stamp, source.type == RowType::tokenized));
    if (std::optional<TokenCache> cache = TokenCache::open(path, stamp)) return *cache;
    throw SystemError("cannot read back {}; set dataset_prepared_path to another folder", path.string());
  }

 private:
  const TokenizerFiles& tokenizer_files() {
    if (!tokenizer_files_) tokenizer_files_ = TokenizerFiles::read(options_.model_folder);
    return *tokenizer_files_;
  }

  std::string describe_settings(const DatasetSource& source) {
    const RowLimits& limits = options_.limits;
    return fmt::format("{} {:?} {:?} {} {} {} {} {}", reader_revision,
                       std::filesystem::absolute(source.path).lexically_normal().string(), source.text_field,
                       source.format ? static_cast<int>(*source.format) : -1, limits.vocabulary,
                       limits.longest_row, static_cast<int>(limits.excess_length),
                       source.type == RowType::completion ? to_hex(tokenizer_files().sha256()) : "tokenized");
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
    std::vector<int64_t> starts{0};
    for (const Path& file : files) {
      starts.push_back(starts.back() + local_files().open(file, OpenMode::read)->size());
    }
    if (source.type == RowType::completion && !tokenizer_) {
      tokenizer_ = std::make_unique<Tokenizer>(tokenizer_files());
    }

    size_t current = 0;
    int64_t reported = 0;
    SampleReader reader(source, options_.limits, tokenizer_.get(), [&](Sample sample, int64_t bytes_read) {
      writer.add(sample);
      if (const int64_t done = starts[current] + bytes_read; done >= reported + mebi) {
        reported = done;
        progress_(static_cast<double>(done) / static_cast<double>(starts.back()));
      }
    });
    for (; current < files.size(); ++current) reader.read(files[current]);
    writer.finish(reader.counts());
  }

  const CorpusOptions& options_;
  const Corpus::ReadProgress& progress_;
  std::optional<TokenizerFiles> tokenizer_files_;
  std::unique_ptr<Tokenizer> tokenizer_;
};

std::string summarize(const DatasetSource& source, const TokenCacheHeader& header) {
  std::string line = fmt::format("{}: {}, {}", source.path, format_count(header.rows, "row"),
                                 format_count(header.tokens, "token"));
  const auto mention = [&](int64_t rows, std::string_view fate) {
    if (rows > 0) line += fmt::format("; {} {}", format_count(rows, "row"), fate);
  };
  mention(header.counts.too_long, "dropped as longer than sequence_len");
  mention(header.counts.truncated, "cut to sequence_len");
  mention(header.counts.without_target, "dropped for having no target");
  return line;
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
                       header.counts.too_long > 0
                           ? "raise sequence_len or set excess_length_strategy: truncate"
                           : "check the file or take it out of 'datasets'");
    }
    ends_.push_back((ends_.empty() ? 0 : ends_.back()) + header.rows);
  }
}

Sample Corpus::sample(int64_t row) const {
  const auto part = std::ranges::upper_bound(ends_, row) - ends_.begin();
  return caches_.at(part).sample(row - (part == 0 ? 0 : ends_[part - 1]));
}

std::string Corpus::sha256() const {
  Sha256 hash;
  for (const TokenCache& cache : caches_) {
    hash.update(std::as_bytes(std::span(cache.header().content_sha256)));
  }
  return hash.finish();
}

}  // namespace zrun
