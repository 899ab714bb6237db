#pragma once

#include "core/folder_claim.h"

namespace zrun::tools {

// A hidden staging folder whose contents become `target` once they are complete. It is created beside a new
// target but inside an existing empty one, which may be a mount point or a working directory and so cannot be
// replaced.
class StagedFolder {
 public:
  // Refuses a target that holds anything, and removes what a killed export to it left.
  StagedFolder(FileSystem& files, const Path& target);
  StagedFolder(const StagedFolder&) = delete;
  StagedFolder& operator=(const StagedFolder&) = delete;
  ~StagedFolder();

  const Path& path() const { return staging_; }
  void require_space(int64_t needed_bytes) const;

  // The files must have been synced.
  void publish();

 private:
  FileSystem& files_;
  Path target_;
  bool is_inside_;
  Path staging_;
  std::unique_ptr<FolderClaim> claim_;
};

}  // namespace zrun::tools
