// If the input is a protobuf message, each of its fields becomes a record with a valid frame. Any other input
// is the file itself. Whatever the journal then says must be safe for a transport to act on.

#include <absl/log/globals.h>
#include <google/protobuf/unknown_field_set.h>
#include <unistd.h>

#include "core/hash.h"
#include "hub_upload/up/journal.h"
#include "hub_upload/xet/xorb.h"
#include "test/fuzz/harness.h"
#include "test/fuzz/message_mutator.h"

namespace zrun::fuzz {
namespace {

// A RecordLog opens its file itself, so this one cannot be in a FileSystem of the tests.
struct ScratchFile {
  const Path path = std::filesystem::temp_directory_path() / fmt::format("zrun-fuzz-{}.journal", ::getpid());

  ScratchFile() {
    absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);  // protobuf logs each string that is not UTF-8.
  }
  ~ScratchFile() { std::filesystem::remove(path); }
};

// Also takes the stamp that the records give, or a mutated one would void them all.
std::string file_of(std::string_view input, hub::Stamp& stamp) {
  google::protobuf::UnknownFieldSet fields;
  if (!fields.ParseFromString(input)) return std::string(input);
  std::string file;
  for (int index = 0; index < fields.field_count(); ++index) {
    if (fields.field(index).type() != google::protobuf::UnknownField::TYPE_LENGTH_DELIMITED) continue;
    const std::string_view record = fields.field(index).length_delimited();
    const auto length = static_cast<uint32_t>(record.size());
    file.append(reinterpret_cast<const char*>(&length), sizeof length)
        .append(sha256(record), 0, 8)
        .append(record);
    proto::JournalRecord entry;
    if (!entry.ParseFromString(record) || !entry.has_source()) continue;
    const proto::SourceStamp& given = entry.source();
    if (given.size() >= 0 && given.size() < mebi * gibi) {
      stamp = {given.size(), given.inode(), given.modified_ns(), given.changed_ns()};
    }
  }
  return file;
}

void check_prefix(const proto::HashedPrefix& prefix, int64_t file_bytes) {
  expect(prefix.size() >= 0 && prefix.size() <= file_bytes, "a prefix inside the file");
  hub::ResumableSha256(prefix.sha256_state(), prefix.size()).finish();
}

void check_cuts(hub::Journal& journal) {
  int64_t end = 0;
  journal.for_each_cut([&](Range range, const std::vector<xet::Chunk>& chunks) {
    expect(range.begin == end, "cuts without gaps");
    for (const xet::Chunk& chunk : chunks) {
      expect(chunk.size > 0 && chunk.size <= xet::max_chunk_bytes, "a chunk that Xet allows");
      end += chunk.size;
    }
    expect(range.end == end && !range.empty(), "chunks that fill their cut");
    expect(range.size() <= xet::max_xorb_bytes && 8 * std::ssize(chunks) <= xet::xorb_headroom_bytes,
           "a cut that fits a xorb's buffer");
  });
  expect(end == journal.facts().cut.size(), "cuts up to where cutting resumes");
}

void check_parts(const hub::Journal::Facts& facts) {
  const int parts = facts.multipart ? facts.multipart->part_urls_size() : 0;
  expect(!facts.multipart || parts * facts.multipart->part_size() > 0, "parts that hold something");
  for (const auto& [number, etag] : facts.etags) {
    expect(number >= 1 && number <= parts, "a part of the upload");
  }
}

void check(const Path& path, const hub::SourceFile& source) {
  hub::RecordLog log;
  expect(log.try_open(path, [](const Message& trouble) { throw std::runtime_error(trouble.text); }),
         "a free log");
  hub::Journal journal(log, "url", source);
  const hub::Journal::Facts facts = journal.facts();
  expect(facts.sha256.empty() || facts.sha256.size() == 32, "a whole digest");
  check_prefix(facts.hashed_prefix, source.stamp.size);
  check_prefix(facts.cut, source.stamp.size);
  check_cuts(journal);
  check_parts(facts);
  journal.record_sha256(sha256("content"));
  expect(hub::Journal(log, "url", source).facts().sha256 == sha256("content"), "a new record to count");
}

}  // namespace

void try_input(std::string_view input) {
  static const ScratchFile scratch;
  // The file that test/fixtures/journal-v1 is about.
  hub::SourceFile source{.stamp = {1000, 77, 1'700'000'000'123'456'789, 1'700'000'001'000'000'001}};
  std::filesystem::remove(scratch.path);  // Emptying it instead would make some file systems sync.
  local_files().open(scratch.path, OpenMode::create)->write_at(0, bytes_of(file_of(input, source.stamp)));
  is_accepted([&] { check(scratch.path, source); });
}

}  // namespace zrun::fuzz

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
  return zrun::fuzz::mutate_message(data, size, max_size, seed);
}
