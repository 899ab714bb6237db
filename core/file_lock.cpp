#include "core/file_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>

#include "core/error.h"

namespace zrun {
namespace {

bool is_still_at(const Descriptor& descriptor, const Path& path) {
  struct stat held{};
  struct stat named{};
  return ::fstat(descriptor.get(), &held) == 0 && ::stat(path.c_str(), &named) == 0 &&
         held.st_ino == named.st_ino;
}

// Returns an invalid descriptor if the lock is taken and `operation` is non-blocking.
Descriptor acquire(const Path& path, int operation, mode_t permissions) {
  // The last holder removes the file, so the one that was locked may be gone. The tries are bounded because
  // some FUSE file systems have no stable inode numbers.
  constexpr int most_tries = 100;
  for (int tries = 1;; ++tries) {
    Descriptor descriptor = Descriptor::open(path.c_str(), O_RDWR | O_CREAT, permissions);
    if (!descriptor) {
      throw SystemError("cannot write {}: {}", path.string(), std::generic_category().message(errno));
    }
    const int error = ::flock(descriptor.get(), operation) == 0 ? 0 : errno;
    if (error == EWOULDBLOCK) return Descriptor();
    if (error != EINTR && (is_still_at(descriptor, path) || tries >= most_tries)) return descriptor;
  }
}

}  // namespace

FileLock FileLock::wait_for(const Path& path) { return {path, acquire(path, LOCK_EX, 0666)}; }

std::optional<FileLock> FileLock::try_for(const Path& path, mode_t permissions) {
  Descriptor descriptor = acquire(path, LOCK_EX | LOCK_NB, permissions);
  if (!descriptor) return std::nullopt;
  return FileLock(path, std::move(descriptor));
}

std::string FileLock::identity() const {
  struct stat held{};
  if (::flock(descriptor_.get(), LOCK_EX | LOCK_NB) != 0 || ::fstat(descriptor_.get(), &held) != 0) return "";
  return fmt::format("{}:{}", held.st_dev, held.st_ino);
}

// If the folder has been moved, a file at this path belongs to another process and must stay.
FileLock::~FileLock() {
  if (descriptor_ && is_still_at(descriptor_, path_)) ::unlink(path_.c_str());
}

}  // namespace zrun
