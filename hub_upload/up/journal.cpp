#include "hub_upload/up/journal.h"

#include <cstring>
#include <ctime>

#include "core/hash.h"
#include "hub_upload/up/chunk_index.h"
#include "hub_upload/xet/xorb.h"

namespace zrun::hub {
namespace {

using Record = proto::JournalRecord;

constexpr std::string_view journal_extension = ".journal";
constexpr size_t digest_bytes = 32;
// The store garbage-collects xorbs that no shard references. The official client trusts its records this
// long.
constexpr int64_t xorb_note_lifetime_s = int64_t{21} * 24 * 3600;
constexpr int64_t max_valid_size = int64_t{1} << 53;  // Sums of sizes below this cannot overflow.

std::string raw(const xet::Hash& hash) { return {reinterpret_cast<const char*>(hash.data()), hash.size()}; }

xet::Hash hash_at(std::string_view bytes, size_t index = 0) {
  xet::Hash hash{};
  expect(bytes.size() >= (index + 1) * hash.size(), "whole hashes in a journal record");
  std::memcpy(hash.data(), bytes.data() + index * hash.size(), hash.size());
  return hash;
}

// A record that does not parse has no kind, and is skipped like a record of a later version.
Record parsed(const std::string& bytes) {
  Record entry;
  return entry.ParseFromString(bytes) ? entry : Record();
}

void fill(proto::HashedPrefix& prefix, int64_t size, const ResumableSha256& hash) {
  prefix.set_size(size);
  prefix.set_sha256_state(hash.state());
}

bool is_prefix_of(const proto::HashedPrefix& prefix, int64_t file_bytes) {
  constexpr int64_t block_bytes = 64;
  return prefix.size() >= 0 && prefix.size() <= file_bytes &&
         prefix.sha256_state().size() == digest_bytes + (prefix.size() % block_bytes);
}

bool is_xorb_at(const proto::XorbCut& cut, int64_t start) {
  constexpr int64_t max_chunks = (xet::max_xorb_bytes / xet::min_chunk_bytes) + 1;
  int64_t bytes = 0;
  for (const uint32_t size : cut.chunk_sizes()) {
    if (size == 0 || size > xet::max_chunk_bytes) return false;
    bytes += size;
  }
  return bytes > 0 && bytes <= xet::max_xorb_bytes && cut.prefix().size() == start + bytes &&
         cut.chunk_sizes_size() <= max_chunks &&
         cut.chunk_hashes().size() == cut.chunk_sizes_size() * sizeof(xet::Hash);
}

bool parts_cover(const proto::MultipartUpload& upload, int64_t file_bytes) {
  return upload.part_size() > 0 && file_bytes >= 0 && upload.part_urls_size() > 0 &&
         upload.part_urls_size() == ((file_bytes - 1) / upload.part_size()) + 1;
}

}  // namespace

Path journal_path(const Path& folder, const std::string& repo_url, const std::string& revision,
                  const std::string& path_in_repo) {
  return folder / fmt::format("{}{}", to_hex(sha256(repo_url + "\n" + revision + "\n" + path_in_repo)),
                              journal_extension);
}

void prune_journals(const Path& folder) {
  const auto oldest_kept = std::filesystem::file_time_type::clock::now() - std::chrono::days(30);
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    const Path extension = entry.path().extension();
    if ((extension == journal_extension || extension == chunk_index_extension) &&
        entry.last_write_time(ignored) < oldest_kept) {
      std::filesystem::remove(entry.path(), ignored);
    }
  }
}

Journal::Journal(RecordLog& log, std::string repo_url, const SourceFile& source)
    : log_(log), repo_url_(std::move(repo_url)), source_(source) {
  bool is_valid = true;
  log_.for_each([&](const std::string& bytes) {
    const Record entry = parsed(bytes);
    if (entry.header().format_version() > journal_format_version) {
      throw InputError(
          "the journal {} has format version {}, and this release reads up to {}; upgrade zrun, or remove it "
          "to send {} from its start",
          path().string(), entry.header().format_version(), journal_format_version, source.path_in_repo);
    }
    is_valid = is_valid && is_valid_next(entry);
    if (is_valid) apply(entry);
  });
  // A journal only saves work, so an inconsistent one is dropped instead of failing every run.
  if (!is_valid) clear();
  if (records_ == 0) {
    begin();
  } else if (stamp_ != source.stamp) {
    record_source();
  }
}

// A checksum shows that a record is as it was written, not that zrun wrote it.
bool Journal::is_valid_next(const Record& entry) const {
  const int64_t file_bytes = stamp_ ? stamp_->size : -1;
  switch (entry.kind_case()) {
    case Record::kSource: return entry.source().size() >= 0 && entry.source().size() <= max_valid_size;
    case Record::kHashedPrefix: return is_prefix_of(entry.hashed_prefix(), file_bytes);
    case Record::kSha256: return entry.sha256().empty() || entry.sha256().size() == digest_bytes;
    case Record::kXorbCut:
      return is_prefix_of(entry.xorb_cut().prefix(), file_bytes) &&
             is_xorb_at(entry.xorb_cut(), facts_.cut.size());
    case Record::kXorbStored: return entry.xorb_stored().size() == sizeof(xet::Hash);
    case Record::kMultipart: return parts_cover(entry.multipart(), file_bytes);
    case Record::kPartStored:
      return facts_.multipart && entry.part_stored().number() >= 1 &&
             entry.part_stored().number() <= facts_.multipart->part_urls_size();
    default: return true;
  }
}

void Journal::clear() {
  log_.clear();
  facts_ = {};
  stored_.clear();
  records_ = 0;
}

void Journal::begin() {
  Record entry;
  entry.mutable_header()->set_format_version(journal_format_version);
  entry.mutable_header()->set_repo_url(repo_url_);
  entry.mutable_header()->set_path_in_repo(source_.path_in_repo);
  record(entry);
  record_source();
}

void Journal::record_source() {
  Record entry;
  proto::SourceStamp& stamp = *entry.mutable_source();
  stamp.set_size(source_.stamp.size);
  stamp.set_inode(source_.stamp.inode);
  stamp.set_modified_ns(source_.stamp.modified_ns);
  stamp.set_changed_ns(source_.stamp.changed_ns);
  record(entry);
}

void Journal::record(const Record& entry) {
  const std::scoped_lock lock(mutex_);
  log_.append(entry.SerializeAsString());
  apply(entry);
}

void Journal::apply(const Record& entry) {
  switch (entry.kind_case()) {
    case Record::kSource: {
      const proto::SourceStamp& stamp = entry.source();
      stamp_ = {stamp.size(), stamp.inode(), stamp.modified_ns(), stamp.changed_ns()};
      source_record_ = records_;
      facts_.hashed_prefix.Clear();
      facts_.sha256.clear();
      facts_.cut.Clear();
      break;
    }
    case Record::kHashedPrefix: facts_.hashed_prefix = entry.hashed_prefix(); break;
    case Record::kSha256: facts_.sha256 = entry.sha256(); break;
    case Record::kXorbCut: facts_.cut = entry.xorb_cut().prefix(); break;
    case Record::kXorbStored: {
      const bool is_old =
          entry.noted_at_s() != 0 && entry.noted_at_s() < std::time(nullptr) - xorb_note_lifetime_s;
      (is_old ? stale_ : stored_).insert(hash_at(entry.xorb_stored()));
      break;
    }
    case Record::kXorbsForgotten: stored_.clear(); break;
    case Record::kMultipart:
    case Record::kBasicStarted:
    case Record::kLfsFinishedSha256:
      facts_.multipart = entry.has_multipart() ? std::optional(entry.multipart()) : std::nullopt;
      facts_.etags.clear();
      facts_.basic_started = entry.basic_started();
      facts_.lfs_finished_sha256 = entry.lfs_finished_sha256();
      break;
    case Record::kPartStored: facts_.etags[entry.part_stored().number()] = entry.part_stored().etag(); break;
    case Record::kHeader:
    case Record::KIND_NOT_SET: break;
  }
  ++records_;
}

Journal::Facts Journal::facts() const {
  const std::scoped_lock lock(mutex_);
  Facts copy = facts_;
  copy.has_stored_xorbs = !stored_.empty();
  return copy;
}

bool Journal::is_stored(const xet::Hash& xorb) const {
  const std::scoped_lock lock(mutex_);
  return stored_.contains(xorb);
}

bool Journal::is_stale(const xet::Hash& xorb) const {
  const std::scoped_lock lock(mutex_);
  return stale_.contains(xorb) && !stored_.contains(xorb);
}

void Journal::for_each_cut(const std::function<void(Range, const std::vector<xet::Chunk>&)>& visit) {
  const int64_t first = source_record_;
  int64_t index = 0;
  Range covered;
  log_.for_each([&](const std::string& bytes) {
    if (index++ < first) return;
    const Record entry = parsed(bytes);
    if (!entry.has_xorb_cut()) return;
    std::vector<xet::Chunk> chunks;
    for (const uint32_t size : entry.xorb_cut().chunk_sizes()) {
      chunks.push_back({hash_at(entry.xorb_cut().chunk_hashes(), chunks.size()), size});
    }
    covered = {covered.end, entry.xorb_cut().prefix().size()};
    visit(covered, chunks);
  });
}

void Journal::record_hashed_prefix(int64_t size, const ResumableSha256& hash) {
  Record entry;
  fill(*entry.mutable_hashed_prefix(), size, hash);
  record(entry);
}

void Journal::record_sha256(const std::string& digest) {
  Record entry;
  entry.set_sha256(digest);
  record(entry);
}

void Journal::record_cut(std::span<const xet::Chunk> chunks, int64_t end, const ResumableSha256& hash) {
  Record entry;
  proto::XorbCut& cut = *entry.mutable_xorb_cut();
  for (const xet::Chunk& chunk : chunks) {
    *cut.mutable_chunk_hashes() += raw(chunk.hash);
    cut.add_chunk_sizes(static_cast<uint32_t>(chunk.size));
  }
  fill(*cut.mutable_prefix(), end, hash);
  record(entry);
}

void Journal::record_stored(const xet::Hash& xorb) {
  Record entry;
  entry.set_xorb_stored(raw(xorb));
  entry.set_noted_at_s(std::time(nullptr));
  record(entry);
}

void Journal::forget_xorbs() {
  Record entry;
  entry.set_xorbs_forgotten(true);
  record(entry);
}

void Journal::record_multipart(const proto::MultipartUpload& upload) {
  Record entry;
  *entry.mutable_multipart() = upload;
  record(entry);
}

void Journal::record_part(int number, const std::string& etag) {
  Record entry;
  entry.mutable_part_stored()->set_number(number);
  entry.mutable_part_stored()->set_etag(etag);
  record(entry);
}

void Journal::record_basic_started() {
  Record entry;
  entry.set_basic_started(true);
  record(entry);
}

void Journal::record_lfs_finished(const std::string& digest) {
  Record entry;
  entry.set_lfs_finished_sha256(digest);
  record(entry);
}

void Journal::reduce_to_digest() {
  const std::string digest = facts_.sha256;
  clear();
  begin();
  record_sha256(digest);
}

}  // namespace zrun::hub
