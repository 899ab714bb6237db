#pragma once

#include <optional>

#include "core/descriptor.h"
#include "core/file_system.h"

namespace zrun {

// An advisory lock on an existing file or folder, which ends with this object or its process.
// Where the file system has no locks, taking one succeeds and protects nothing.
class FileLock {
 public:
  static FileLock wait_for(const Path& path);
  // Nothing if another process holds the lock.
  static std::optional<FileLock> try_for(const Path& path);

 private:
  explicit FileLock(const Path& path);
  Descriptor descriptor_;
};

}  // namespace zrun
