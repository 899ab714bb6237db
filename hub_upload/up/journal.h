#pragma once

#include <map>
#include <optional>
#include <set>

#include "hub_upload/api/digests.h"
#include "hub_upload/up/record_log.h"
#include "hub_upload/up/source_file.h"
#include "hub_upload/xet/hashes.h"
#include "proto/upload_journal.pb.h"

namespace zrun::hub {

constexpr uint32_t journal_format_version = 1;

// The journal of one path on one branch. It is not named after the local file, so a folder that has been
// moved or copied still learns what the server has.
Path journal_path(const Path& folder, const std::string& repo_url, const std::string& revision,
                  const std::string& path_in_repo);

// Removes the journals and chunk indexes that nothing has opened for 30 days.
void prune_journals(const Path& folder);

// The progress of one file's upload, kept on disk so that it can resume. Thread-safe.
class Journal {
 public:
  // Drops the facts about any other version of the file than `source`, and all facts if a record is invalid.
  Journal(RecordLog& log, std::string repo_url, const SourceFile& source);

  struct Facts {
    proto::HashedPrefix hashed_prefix;
    std::string sha256;       // Raw; empty until it is known.
    proto::HashedPrefix cut;  // What the xorb cuts cover.
    bool has_stored_xorbs = false;
    std::optional<proto::MultipartUpload> multipart;
    std::map<int, std::string> etags;  // By part number.
    bool basic_started = false;
    std::string lfs_finished_sha256;
  };
  Facts facts() const;
  const Path& path() const { return log_.path(); }
  bool is_stored(const xet::Hash& xorb) const;
  // Whether the xorb was stored so long ago that it may be garbage-collected. It then does not count as
  // stored.
  bool is_stale(const xet::Hash& xorb) const;

  // Visits the cuts made so far, in order, with the bytes of the file that each covers.
  void for_each_cut(const std::function<void(Range, const std::vector<xet::Chunk>&)>& visit);

  // Invalidates all facts about the local file.
  void record_source();
  void record_hashed_prefix(int64_t size, const ResumableSha256& hash);
  void record_sha256(const std::string& digest);
  void record_cut(std::span<const xet::Chunk> chunks, int64_t end, const ResumableSha256& hash);
  void record_stored(const xet::Hash& xorb);
  void forget_xorbs();
  void record_multipart(const proto::MultipartUpload& upload);
  void record_part(int number, const std::string& etag);
  void record_basic_started();
  void record_lfs_finished(const std::string& digest);

  // Keeps only the SHA-256, so that a later run need not read the file to learn that it is unchanged.
  void reduce_to_digest();

 private:
  bool is_valid_next(const proto::JournalRecord& entry) const;
  void clear();
  void begin();
  void record(const proto::JournalRecord& entry);
  void apply(const proto::JournalRecord& entry);

  RecordLog& log_;
  std::string repo_url_;
  const SourceFile& source_;
  mutable std::mutex mutex_;
  Facts facts_;
  std::optional<Stamp> stamp_;
  std::set<xet::Hash> stored_;
  std::set<xet::Hash> stale_;
  int64_t records_ = 0;
  std::atomic<int64_t> source_record_ = 0;
};

}  // namespace zrun::hub
