#include "core/file_lock.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>

namespace zrun {

FileLock::FileLock(const Path& path) : descriptor_(::open(path.c_str(), O_RDWR | O_CLOEXEC)) {
  // NFS locks only what is open for writing, which a folder cannot be.
  if (!descriptor_) descriptor_ = Descriptor(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
}

FileLock FileLock::wait_for(const Path& path) {
  FileLock lock(path);
  while (::flock(lock.descriptor_.get(), LOCK_EX) != 0 && errno == EINTR) {
  }
  return lock;
}

std::optional<FileLock> FileLock::try_for(const Path& path) {
  FileLock lock(path);
  if (::flock(lock.descriptor_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return std::nullopt;
  return lock;
}

}  // namespace zrun
