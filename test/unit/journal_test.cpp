#include "hub_upload/up/journal.h"

#include <catch2/generators/catch_generators_range.hpp>

#include <random>

#include "core/hash.h"
#include "hub_upload/up/chunk_index.h"
#include "test/support/checks.h"
#include "test/support/scratch_folder.h"

namespace zrun::hub {
namespace {

using test::ContainsSubstring;

const std::string repo_url = "https://hub.example/org/model";
const SourceFile source{
    "unused", "step 1/größe.bin", {1000, 77, 1'700'000'000'123'456'789, 1'700'000'001'000'000'001}};
const std::string content = std::string(400, 'a') + std::string(600, 'b');

std::vector<xet::Chunk> chunks_of(std::initializer_list<Range> ranges) {
  std::vector<xet::Chunk> chunks;
  for (const Range range : ranges) {
    chunks.push_back(xet::hash_chunk(bytes_of(content).subspan(range.begin, range.size())));
  }
  return chunks;
}

const std::vector first_cut = chunks_of({{0, 100}, {100, 333}});
const std::vector second_cut = chunks_of({{333, 901}});

struct OpenLog : RecordLog {
  explicit OpenLog(const Path& path) {
    REQUIRE(try_open(path, [](const Message& trouble) { FAIL(trouble.text); }));
  }

  std::vector<std::string> records() {
    std::vector<std::string> found;
    for_each([&](const std::string& record) { found.push_back(record); });
    return found;
  }
};

// Every kind of record, as the frozen sample has them.
void write_sample(const Path& path) {
  OpenLog log(path);
  Journal journal(log, repo_url, source);
  journal.record_stored(xet::xorb_hash(second_cut));
  journal.forget_xorbs();
  journal.record_basic_started();
  journal.record_lfs_finished(sha256("other"));
  ResumableSha256 hash;
  hash.update(bytes_of(content).first(333));
  journal.record_hashed_prefix(333, hash);
  journal.record_cut(first_cut, 333, hash);
  journal.record_stored(xet::xorb_hash(first_cut));
  hash.update(bytes_of(content).subspan(333, 568));
  journal.record_cut(second_cut, 901, hash);
  journal.record_sha256(sha256(content));
  proto::MultipartUpload upload;
  upload.set_sha256(sha256(content));
  upload.set_part_size(600);
  upload.add_part_urls("https://store.example/1?s=a");
  upload.add_part_urls("https://store.example/2?s=b");
  upload.set_completion_url("https://hub.example/complete");
  upload.mutable_verify()->set_url("https://hub.example/verify");
  (*upload.mutable_verify()->mutable_headers())["x-key"] = "value";
  journal.record_multipart(upload);
  journal.record_part(2, "\"etag\"");
}

std::string finished_from(const proto::HashedPrefix& prefix) {
  ResumableSha256 hash(prefix.sha256_state(), prefix.size());
  hash.update(bytes_of(content).subspan(prefix.size()));
  return hash.finish();
}

using Cuts = std::vector<std::pair<Range, std::vector<xet::Chunk>>>;

Cuts cuts_in(Journal& journal) {
  Cuts cuts;
  journal.for_each_cut(
      [&](Range range, const std::vector<xet::Chunk>& chunks) { cuts.emplace_back(range, chunks); });
  return cuts;
}

TEST_CASE("a journal opens whole, whether it is new or of format version 1", "[journal]") {
  const test::ScratchFolder folder;
  const Path path = journal_path(folder.path(), repo_url, "main", source.path_in_repo);
  if (GENERATE(true, false)) {
    write_sample(path);
  } else {
    std::filesystem::copy(test::source_path("test/fixtures/journal-v1"), folder.path());
  }
  OpenLog log(path);
  Journal journal(log, repo_url, source);
  const Journal::Facts facts = journal.facts();
  CHECK(facts.sha256 == sha256(content));
  CHECK(facts.hashed_prefix.size() == 333);
  CHECK(finished_from(facts.hashed_prefix) == facts.sha256);
  CHECK(finished_from(facts.cut) == facts.sha256);
  CHECK(cuts_in(journal) == Cuts{{{0, 333}, first_cut}, {{333, 901}, second_cut}});
  CHECK(journal.is_stored(xet::xorb_hash(first_cut)));
  CHECK_FALSE(journal.is_stored(xet::xorb_hash(second_cut)));
  CHECK(facts.lfs_finished_sha256.empty());
  CHECK_FALSE(facts.basic_started);
  CHECK(facts.etags == std::map<int, std::string>{{2, "\"etag\""}});
  const proto::MultipartUpload upload = facts.multipart.value_or(proto::MultipartUpload());
  REQUIRE(upload.part_urls_size() == 2);
  CHECK(upload.sha256() == facts.sha256);
  CHECK(upload.part_size() == 600);
  CHECK(upload.part_urls(1) == "https://store.example/2?s=b");
  CHECK(upload.completion_url() == "https://hub.example/complete");
  CHECK(upload.verify().headers().at("x-key") == "value");
}

TEST_CASE("another version of the file voids what was read, but not what the server has", "[journal]") {
  const test::ScratchFolder folder;
  const Path path = folder.path() / "journal";
  write_sample(path);
  SourceFile changed = source;
  switch (GENERATE(0, 1, 2, 3)) {
    case 0: ++changed.stamp.size; break;
    case 1: ++changed.stamp.inode; break;
    case 2: ++changed.stamp.modified_ns; break;
    default: ++changed.stamp.changed_ns;
  }
  OpenLog log(path);
  Journal journal(log, repo_url, changed);
  const Journal::Facts facts = journal.facts();
  CHECK(facts.sha256.empty());
  CHECK(facts.hashed_prefix.size() + facts.cut.size() == 0);
  CHECK(cuts_in(journal).empty());
  CHECK(journal.is_stored(xet::xorb_hash(first_cut)));
  CHECK(facts.etags.size() == 1);
}

TEST_CASE("a log that is torn or damaged at any byte keeps the records before it, and can grow",
          "[journal]") {
  const test::ScratchFolder folder;
  const Path path = folder.path() / "log";
  const std::vector<std::string> records{"first", "", "three", "last!"};
  std::vector<uintmax_t> ends;
  for (const std::string& record : records) {
    OpenLog(path).append(record);
    ends.push_back(std::filesystem::file_size(path));
  }
  const std::string whole = read_file(local_files(), path, kibi);
  const bool is_torn = GENERATE(true, false);
  for (size_t offset = 0; offset < whole.size(); ++offset) {
    CAPTURE(is_torn, offset);
    std::string damaged = is_torn ? whole.substr(0, offset) : whole;
    if (!is_torn) damaged[offset] ^= 0x10;
    folder.write("log", damaged);
    std::vector expected(records.begin(), records.begin() + std::ranges::count_if(ends, [&](uintmax_t end) {
                                            return end <= offset;
                                          }));
    OpenLog(path).append("again");
    expected.emplace_back("again");
    REQUIRE(OpenLog(path).records() == expected);
  }
}

TEST_CASE("a log has one holder at a time", "[journal]") {
  const test::ScratchFolder folder;
  const OpenLog holder(folder.path() / "log");
  CHECK_FALSE(RecordLog().try_open(folder.path() / "log", {}));
}

TEST_CASE("a journal of a later release is refused and left as it is", "[journal]") {
  const test::ScratchFolder folder;
  const Path path = folder.path() / "journal";
  proto::JournalRecord header;
  header.mutable_header()->set_format_version(journal_format_version + 1);
  OpenLog log(path);
  log.append(header.SerializeAsString());
  CHECK_THAT(test::refusal_of([&] { Journal(log, repo_url, source).facts(); }),
             ContainsSubstring("upgrade zrun"));
  CHECK(log.records().size() == 1);
}

TEST_CASE("a journal with an impossible record starts afresh", "[journal]") {
  using Record = proto::JournalRecord;
  const auto cut = [](Record& entry, std::initializer_list<uint32_t> sizes, size_t hashes, int64_t end) {
    entry.mutable_xorb_cut()->mutable_chunk_sizes()->Assign(sizes.begin(), sizes.end());
    entry.mutable_xorb_cut()->set_chunk_hashes(std::string(32 * hashes, 'h'));
    entry.mutable_xorb_cut()->mutable_prefix()->set_size(end);
    entry.mutable_xorb_cut()->mutable_prefix()->set_sha256_state(std::string(32 + (end % 64), 's'));
  };
  Record entry;
  const int problem = GENERATE(range(0, 13));
  CAPTURE(problem);
  switch (problem) {
    case 0: entry.set_xorb_stored("short"); break;
    case 1: entry.set_sha256("short"); break;
    case 2: entry.mutable_source()->set_size(-1); break;
    case 3: entry.mutable_hashed_prefix()->set_size(64); break;
    case 4: entry.mutable_hashed_prefix()->set_size(-64); break;
    case 5: cut(entry, {50, 49}, 1, 1000); break;
    case 6: cut(entry, {50}, 1, 1000); break;
    case 7: cut(entry, {100}, 1, 1001); break;
    case 8: cut(entry, {99, 0}, 2, 1000); break;
    case 9: cut(entry, {}, 0, 901); break;
    case 10: entry.mutable_multipart()->add_part_urls("https://store.example/1"); break;
    case 11: entry.mutable_part_stored()->set_number(0); break;
    default: entry.mutable_part_stored()->set_number(3);
  }
  const test::ScratchFolder folder;
  const Path path = folder.path() / "journal";
  write_sample(path);
  OpenLog log(path);
  log.append(entry.SerializeAsString());
  Journal journal(log, repo_url, source);
  CHECK(journal.facts().sha256.empty());
  CHECK_FALSE(journal.facts().multipart);
  CHECK(cuts_in(journal).empty());
  journal.record_sha256(sha256(content));
  CHECK(Journal(log, repo_url, source).facts().sha256 == sha256(content));
}

TEST_CASE("a chunk index opens, whether it is new or of format version 1", "[journal]") {
  const test::ScratchFolder folder;
  const Path path = chunk_index_path(folder.path(), repo_url, to_hex(sha256(content)));
  const xet::Hash xorb = xet::xorb_hash(second_cut);
  if (GENERATE(true, false)) {
    OpenLog log(path);
    ChunkIndex::append(log, {xorb, 5, first_cut});
  } else {
    std::filesystem::copy(test::source_path("test/fixtures/chunk-index-v1"), folder.path());
  }
  const std::vector<xet::Chunk> chunks{second_cut[0], first_cut[1]};
  const Packing packing = ChunkIndex::read(path).pack(chunks);
  CHECK(packing.new_chunks == second_cut);
  REQUIRE(packing.terms.size() == 2);
  CHECK(packing.terms[1].xorb == xorb);
  CHECK(packing.terms[1].first_chunk == 6);
}

TEST_CASE("the terms of any version of a file name its very chunks", "[journal]") {
  const test::ScratchFolder folder;
  std::mt19937 random(GENERATE(range(0, 10)));
  std::map<xet::Hash, std::vector<xet::Chunk>> store;
  std::vector<xet::Chunk> file;
  ChunkIndex previous;
  for (int version = 0; version < 8; ++version) {
    // Few different chunks, so that many occur more than once.
    for (auto added = 1 + (random() % 30); added > 0; --added) {
      const auto place = static_cast<int64_t>(added % 5 == 0 ? random() % (file.size() + 1) : file.size());
      file.insert(file.begin() + place, xet::hash_chunk(bytes_of(std::to_string(random() % 40))));
    }
    const Packing packing = previous.pack(file);
    store[packing.new_xorb] = packing.new_chunks;
    std::vector<xet::Chunk> rebuilt;
    const Path path = folder.path() / std::to_string(version);
    for (const Term& term : packing.terms) {
      const std::vector<xet::Chunk>& xorb = store.at(term.xorb);
      REQUIRE(term.first_chunk + std::ssize(term.chunks) <= std::ssize(xorb));
      std::copy_n(xorb.begin() + term.first_chunk, term.chunks.size(), std::back_inserter(rebuilt));
      OpenLog log(path);
      ChunkIndex::append(log, term);
    }
    REQUIRE(rebuilt == file);
    previous = ChunkIndex::read(path);
  }
}

TEST_CASE("only journals that have rested for a month are pruned", "[journal]") {
  const test::ScratchFolder folder;
  const auto write_aged = [&](std::string_view name, int days) {
    std::filesystem::last_write_time(folder.write(name, ""),
                                     std::filesystem::file_time_type::clock::now() - std::chrono::days(days));
  };
  write_aged("old.journal", 31);
  write_aged("old.chunks", 31);
  write_aged("recent.journal", 29);
  write_aged("other", 31);
  prune_journals(folder.path());
  CHECK(local_files().list(folder.path()) == std::vector<std::string>{"other", "recent.journal"});
}

}  // namespace
}  // namespace zrun::hub
