#include "data/token_cache.h"

#include <bit>

#include "core/error.h"
#include "core/random.h"

namespace zrun {
namespace {

constexpr int64_t header_bytes = sizeof(TokenCacheHeader);
constexpr int64_t entry_bytes = sizeof(TokenCache::IndexEntry);

int64_t words_for_each_token(const TokenCacheHeader& header) { return header.has_labels != 0 ? 2 : 1; }

int64_t index_offset(const TokenCacheHeader& header) {
  return header_bytes + (header.tokens * words_for_each_token(header) * element_bytes(DType::i32));
}

uint32_t checksum(Sample sample) {
  auto sum = static_cast<uint32_t>(sample.tokens.size());
  for (size_t i = 0; i < sample.tokens.size(); ++i) {
    const uint32_t placed = mix32(static_cast<uint32_t>(i)) ^ static_cast<uint32_t>(sample.tokens[i]);
    sum += mix32(mix32(placed) + static_cast<uint32_t>(sample.labels[i]));
  }
  return sum;
}

uint32_t own_checksum(const TokenCache::IndexEntry& entry) {
  const auto words = std::bit_cast<std::array<uint32_t, entry_bytes / sizeof(uint32_t)>>(entry);
  uint32_t sum = 1;
  for (const uint32_t word : std::span(words).first(words.size() - 1)) sum = mix32(sum ^ word);
  return sum;
}

template <class Record>
std::span<const std::byte> record_bytes(const Record& record) {
  return std::as_bytes(std::span(&record, 1));
}

}  // namespace

std::optional<TokenCache> TokenCache::open(const Path& path, std::string_view stamp) {
  TokenCache cache;
  cache.path_ = path;
  try {
    cache.file_ = local_files().open(path, OpenMode::read);
    cache.file_->read_at(0, std::as_writable_bytes(std::span(&cache.header_, 1)));
  } catch (const InputError&) {
    return std::nullopt;
  }

  const int64_t size = cache.file_->size();
  const TokenCacheHeader& header = cache.header_;
  const bool whole = header.samples >= 0 && header.samples < size && header.tokens >= 0 &&
                     header.tokens < size && header.report_bytes >= 0 &&
                     index_offset(header) + (header.samples * entry_bytes) == size - header.report_bytes;
  if (header.format != TokenCacheHeader::current_format || !std::ranges::equal(header.stamp, stamp) ||
      !whole) {
    return std::nullopt;
  }
  std::string report(header.report_bytes, '\0');
  cache.read(size - header.report_bytes, std::as_writable_bytes(std::span(report)));
  if (!std::ranges::equal(header.report_sha256, sha256(report))) return std::nullopt;
  cache.report_ = DatasetReport::parse(report);
  return cache;
}

void TokenCache::report_damage() const {
  throw SystemError("the token cache {} is damaged; delete it, and the next run will rebuild it",
                    path_.string());
}

void TokenCache::read(int64_t offset, std::span<std::byte> bytes) const {
  try {
    file_->read_at(offset, bytes);
  } catch (const InputError&) {
    throw SystemError(
        "the token cache {} has been truncated or can no longer be read; restart the run to rebuild it",
        path_.string());
  }
}

TokenCache::IndexEntry TokenCache::entry_of(int64_t index) const {
  expect(index >= 0 && index < header_.samples, "a sample inside its dataset");
  IndexEntry entry{};
  read(index_offset(header_) + (index * entry_bytes), std::as_writable_bytes(std::span(&entry, 1)));
  if (entry.own_checksum != own_checksum(entry) || entry.first_token < 0 || entry.tokens <= 0 ||
      entry.first_token > header_.tokens - entry.tokens) {
    report_damage();
  }
  return entry;
}

CachedSample TokenCache::sample(int64_t index) const {
  const IndexEntry entry = entry_of(index);
  std::vector<int32_t> words(entry.tokens * words_for_each_token(header_));
  read(header_bytes + stored_bytes(DType::i32, entry.first_token * words_for_each_token(header_)),
       std::as_writable_bytes(std::span(words)));
  CachedSample sample(std::move(words), entry.tokens);
  if (checksum(sample.view()) != entry.sample_checksum) report_damage();
  return sample;
}

TokenCounts TokenCache::counts(int64_t index) const {
  const IndexEntry entry = entry_of(index);
  const int64_t targets = entry.targets;
  return {.total = entry.tokens, .trainable = targets + entry.has_first_label, .targets = targets};
}

TokenCacheWriter::Spool::Spool(const Path& at) : path(at), file(local_files().open(at, OpenMode::create)) {}

void TokenCacheWriter::Spool::append(std::span<const std::byte> bytes) {
  pending.insert(pending.end(), bytes.begin(), bytes.end());
  if (std::ssize(pending) >= mebi) flush();
}

void TokenCacheWriter::Spool::flush() {
  file->write_at(written, pending);
  written += std::ssize(pending);
  pending.clear();
}

TokenCacheWriter::TokenCacheWriter(Path path, std::string_view stamp, bool has_labels)
    : path_(std::move(path)),
      header_{.has_labels = has_labels ? 1 : 0},
      samples_(path_.string() + ".rows"),
      index_(path_.string() + ".index") {
  expect(stamp.size() == header_.stamp.size(), "a SHA-256 stamp");
  std::ranges::copy(stamp, header_.stamp.begin());
  samples_.written = header_bytes;
}

TokenCacheWriter::~TokenCacheWriter() {
  std::error_code already_gone;
  std::filesystem::remove(samples_.path, already_gone);
  std::filesystem::remove(index_.path, already_gone);
}

void TokenCacheWriter::add(Sample sample) {
  TokenCache::IndexEntry entry{.first_token = header_.tokens,
                               .tokens = static_cast<int32_t>(sample.tokens.size()),
                               .targets = static_cast<uint32_t>(sample.targets()),
                               .has_first_label = sample.labels[0] >= 0 ? 1U : 0U,
                               .sample_checksum = checksum(sample)};
  entry.own_checksum = own_checksum(entry);
  index_.append(record_bytes(entry));
  samples_.append(std::as_bytes(sample.tokens));
  if (header_.has_labels != 0) samples_.append(std::as_bytes(sample.labels));
  content_.update(record_bytes(entry.tokens));
  content_.update(std::as_bytes(sample.tokens));
  content_.update(std::as_bytes(sample.labels));
  ++header_.samples;
  header_.tokens += entry.tokens;
}

void TokenCacheWriter::finish(const DatasetReport& report) {
  index_.flush();
  for_each_chunk({0, index_.written}, mebi, [&](Range part) {
    std::vector<std::byte> entries(part.size());
    index_.file->read_at(part.begin, entries);
    samples_.append(entries);
  });
  const std::string serialized = report.serialize();
  samples_.append(std::as_bytes(std::span(serialized)));
  samples_.flush();
  header_.report_bytes = std::ssize(serialized);
  std::ranges::copy(sha256(serialized), header_.report_sha256.begin());
  std::ranges::copy(content_.finish(), header_.content_sha256.begin());
  samples_.file->write_at(0, record_bytes(header_));
  samples_.file->sync();
  local_files().rename(samples_.path, path_);
}

}  // namespace zrun
