#pragma once

#include <list>
#include <set>
#include <vector>

#include "hub_upload/api/patterns.h"
#include "hub_upload/api/repo.h"
#include "hub_upload/filters/credentials.h"
#include "hub_upload/filters/gitignore.h"
#include "hub_upload/up/source_file.h"
#include "hub_upload/upload.h"

namespace zrun::hub {

// The local files of an upload, and the remote ones that it removes.
class Selection {
 public:
  // Refuses a file that cannot be read or named on the Hub, or holds a token, before anything is sent.
  Selection(const UploadRequest& options, std::string_view token, Notify notify);

  // In the order of their paths in the repository.
  const std::vector<SourceFile>& files() const { return files_; }
  int64_t total_bytes() const;
  std::vector<std::string> paths_in_repo() const;

  // The files that the folder's own .gitignore excludes, except those in a folder that it excludes.
  const std::vector<FileOutcome>& ignored() const { return ignored_; }

  bool may_delete() const { return !deleted_.empty() || !options_.removed.empty(); }
  bool deletes(const std::string& remote_path) const;

  // `parent` is the repository as the commit will find it.
  void require_expected(const Listing& parent) const;

 private:
  void add_source(std::string_view token);
  void add_folder(const Path& folder, const std::string& relative_prefix, std::string_view token);
  void add_entry(const Path& path, const std::string& relative, std::string_view token);
  void add_unless_secret(const Path& path, const std::string& relative, std::string_view token);
  Secrets add_file(const Path& path, std::string path_in_repo, std::string_view token);
  bool is_named(const std::string& relative, const std::string& name) const;
  void leave_out(const std::string& relative, std::string_view reason);
  void note_ignored(const Path& path, const std::string& relative, bool is_folder);
  SourceFile* find(const std::string& relative);
  void attach_given_digests();
  void attach_checkpoint_digests(const std::string& relative_prefix);
  bool is_left_out(const std::string& path_in_repo) const;

  const UploadRequest& options_;
  Notify notify_;
  PathMatcher wanted_;
  Patterns deleted_;
  GitIgnore gitignore_;
  std::string prefix_;  // Empty, or ends with a slash.
  std::vector<SourceFile> files_;
  std::vector<FileOutcome> ignored_;
  int64_t ignored_entries_ = 0;
  bool source_is_empty_ = true;
  std::vector<std::string> checkpoints_;  // Their relative prefixes.
  std::list<KnownDigests> own_digests_;
  std::set<std::string> left_out_;  // What cannot be sent is not deleted either.
};

}  // namespace zrun::hub
