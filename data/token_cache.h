#pragma once

#include <array>
#include <memory>
#include <optional>

#include "core/file_system.h"
#include "core/hash.h"
#include "data/dataset_report.h"
#include "data/sample.h"

namespace zrun {

// A dataset's samples in one file: a header, each sample's tokens and any labels, an index, and the report. A
// cache that is stale, damaged or of another version is rebuilt, so the format may change freely.
struct TokenCacheHeader {
  static constexpr uint64_t current_format = 0x04'4b'4f'54'4e'55'52'5a;  // "ZRUNTOK", version 4

  uint64_t format = current_format;
  std::array<char, 32> stamp{};  // A digest of everything that the samples were made from.
  std::array<char, 32> content_sha256{};
  int64_t has_labels = 0;
  int64_t samples = 0;
  int64_t tokens = 0;
  int64_t report_bytes = 0;
  std::array<char, 32> report_sha256{};
};

// A sample that has been read from a cache, and owns its tokens.
class CachedSample {
 public:
  CachedSample(std::vector<int32_t> words, size_t tokens) : words_(std::move(words)), tokens_(tokens) {}

  // If the cache stores no labels, the tokens are the labels.
  Sample view() const& { return {std::span(words_).first(tokens_), std::span(words_).last(tokens_)}; }
  Sample view() && = delete;

 private:
  std::vector<int32_t> words_;
  size_t tokens_;
};

// Reads samples on demand, so memory does not grow with the corpus. The file is not memory-mapped, because
// truncating a mapped file would kill the process with SIGBUS.
class TokenCache {
 public:
  // Returns nullopt if the file is missing, incomplete or has another stamp.
  static std::optional<TokenCache> open(const Path& path, std::string_view stamp);

  const TokenCacheHeader& header() const { return header_; }
  const DatasetReport& report() const { return report_; }
  // These throw if what they read has been damaged since it was written.
  CachedSample sample(int64_t index) const;
  TokenCounts counts(int64_t index) const;  // Reads only the index.

  struct IndexEntry {
    int64_t first_token;
    int32_t tokens;
    uint32_t targets : 31;
    uint32_t has_first_label : 1;
    uint32_t sample_checksum;
    uint32_t own_checksum;  // Ranks also use the entries of samples that they never read.
  };

 private:
  IndexEntry entry_of(int64_t index) const;
  void read(int64_t offset, std::span<std::byte> bytes) const;
  [[noreturn]] void report_damage() const;

  Path path_;
  TokenCacheHeader header_;
  DatasetReport report_;
  std::shared_ptr<const File> file_;
};

class TokenCacheWriter {
 public:
  // The caller must hold the lock for `path`. The cache file appears atomically.
  TokenCacheWriter(Path path, std::string_view stamp, bool has_labels);
  ~TokenCacheWriter();
  TokenCacheWriter(const TokenCacheWriter&) = delete;
  TokenCacheWriter& operator=(const TokenCacheWriter&) = delete;

  void add(Sample sample);
  void finish(const DatasetReport& report);

 private:
  // A temporary file that is written front to back.
  struct Spool {
    Path path;
    std::unique_ptr<File> file;
    int64_t written = 0;
    std::vector<std::byte> pending;

    explicit Spool(const Path& at);
    void append(std::span<const std::byte> bytes);
    void flush();
  };

  Path path_;
  TokenCacheHeader header_;
  Sha256 content_;
  Spool samples_;
  Spool index_;
};

}  // namespace zrun
