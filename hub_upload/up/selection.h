#pragma once

#include <list>
#include <set>
#include <vector>

#include "hub_upload/api/patterns.h"
#include "hub_upload/api/repo.h"
#include "hub_upload/up/source_file.h"
#include "hub_upload/upload.h"

namespace zrun::hub {

// The local files of an upload, and the remote ones that it removes.
class Selection {
 public:
  // Refuses a file that cannot be read or named on the Hub, before anything is sent.
  Selection(const UploadRequest& options, const Notify& notify);

  // In the order of their paths in the repository.
  const std::vector<SourceFile>& files() const { return files_; }
  int64_t total_bytes() const;
  std::vector<std::string> paths_in_repo() const;

  bool may_delete() const { return !deleted_.empty(); }
  bool deletes(const std::string& remote_path) const;

 private:
  void add_folder(const Path& folder, const std::string& relative_prefix, const Notify& notify);
  void add_source(const Notify& notify);
  void attach_digests();
  void add_file(const Path& path, std::string path_in_repo);
  bool is_left_out(const std::string& path_in_repo) const;

  const UploadRequest& options_;
  PathMatcher wanted_;
  Patterns deleted_;
  std::string prefix_;  // Empty, or with a slash at its end.
  std::vector<SourceFile> files_;
  std::list<KnownDigests> text_digests_;
  std::set<std::string> left_out_;  // What cannot be sent is not deleted either.
};

}  // namespace zrun::hub
