#pragma once

#include <optional>

#include "core/descriptor.h"
#include "core/file_system.h"

namespace zrun {

// An advisory lock that ends with this object or its process. Its file exists only while it is held, or after
// a kill. Where the file system has no locks, taking one succeeds and protects nothing; see FolderClaim.
class FileLock {
 public:
  static FileLock wait_for(const Path& path);
  // Returns nullopt if another process holds the lock.
  static std::optional<FileLock> try_for(const Path& path, mode_t permissions = 0666);

  // Identifies the locked file on this host, so an earlier holder with the same identity must have exited.
  // Empty if the file system has no locks.
  std::string identity() const;

  FileLock(FileLock&&) = default;
  FileLock& operator=(FileLock&&) = delete;
  ~FileLock();

 private:
  FileLock(Path path, Descriptor descriptor) : path_(std::move(path)), descriptor_(std::move(descriptor)) {}

  Path path_;
  Descriptor descriptor_;
};

}  // namespace zrun
