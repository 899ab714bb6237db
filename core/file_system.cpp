#include "core/file_system.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "core/descriptor.h"
#include "core/error.h"
#include "core/text.h"

namespace zrun {
namespace {

std::error_code last_error() { return {errno, std::generic_category()}; }

[[noreturn]] void fail_to_write(std::string_view action, const Path& path, std::error_code error) {
  const bool full = error.value() == ENOSPC || error.value() == EDQUOT;
  throw SystemError("cannot {} {}: {}{}", action, path.string(), error.message(),
                    full ? "; free some space or write to another disk" : "");
}

bool is_on_nfs(const Path& path) {
  struct statfs volume{};
  return ::statfs(path.c_str(), &volume) == 0 && volume.f_type == NFS_SUPER_MAGIC;
}

// NFS and FUSE answer from a cache, which may be older than another host's writes.
void refresh_attributes(int descriptor_or_folder, const char* path) {
  struct statx ignored{};
  ::statx(descriptor_or_folder, path, AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_SIZE | STATX_MTIME,
          &ignored);
}

class LocalFile final : public File {
 public:
  LocalFile(Path path, OpenMode mode) : path_(std::move(path)), descriptor_(open_descriptor(path_, mode)) {
    if (!descriptor_ && mode == OpenMode::read) fail_to_read();
    if (!descriptor_) fail_to_write("write", path_, last_error());
    const mode_t kind = status().st_mode;
    if (!S_ISREG(kind)) {
      throw InputError("{} is {}; a regular file is needed", path_.string(),
                       S_ISDIR(kind) ? "a folder" : "a pipe or a device");
    }
  }

  int64_t size() const override {
    refresh_attributes(descriptor_.get(), "");
    return status().st_size;
  }

  void read_at(int64_t offset, std::span<std::byte> bytes) const override {
    while (!bytes.empty()) {
      const ssize_t count = ::pread(descriptor_.get(), bytes.data(), bytes.size(), offset);
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) fail_to_read();
      if (count == 0) {
        throw InputError("{} is truncated: it ends before byte {}; copy or download it again", path_.string(),
                         format_count(offset + std::ssize(bytes)));
      }
      bytes = bytes.subspan(count);
      offset += count;
    }
  }

  void write_at(int64_t offset, std::span<const std::byte> bytes) override {
    while (!bytes.empty()) {
      const ssize_t count = ::pwrite(descriptor_.get(), bytes.data(), bytes.size(), offset);
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) fail_to_write("write", path_, last_error());
      bytes = bytes.subspan(count);
      offset += count;
    }
  }

  void begin_sync(Range bytes) override {
    // Flush whole pages only, because a write to a page that is being flushed may block.
    constexpr int64_t page_bytes = 4 * kibi;
    const Range pages{round_up(bytes.begin, page_bytes), bytes.end / page_bytes * page_bytes};
    if (pages.end > pages.begin) {
      ::sync_file_range(descriptor_.get(), pages.begin, pages.size(), SYNC_FILE_RANGE_WRITE);
    }
    // Drop flushed pages from the page cache. Reusing them is far cheaper than growing the cache.
    constexpr int64_t stride_bytes = 16 * mebi;
    if (bytes.end < recycled_at_ + stride_bytes) return;
    const int64_t begin = std::max<int64_t>(recycled_at_ - (8 * stride_bytes), 0);
    recycled_at_ = bytes.end;
    ::posix_fadvise(descriptor_.get(), begin, recycled_at_ - begin, POSIX_FADV_DONTNEED);
  }

  void sync() override {
    if (::fsync(descriptor_.get()) != 0) fail_to_write("write", path_, last_error());
  }

 private:
  static Descriptor open_descriptor(const Path& path, OpenMode mode) {
    // Without O_NONBLOCK, opening a pipe would wait for its other end for ever.
    int flags = O_NONBLOCK | (mode == OpenMode::read ? O_RDONLY : O_RDWR);
    if (mode == OpenMode::create) flags |= O_CREAT | O_TRUNC;
    // Unless writes are synchronous, the NFS client widens them to whole pages, over another host's bytes.
    if (mode == OpenMode::update && is_on_nfs(path)) flags |= O_DSYNC;
    return Descriptor::open(path.c_str(), flags);
  }

  struct stat status() const {
    struct stat result{};
    if (::fstat(descriptor_.get(), &result) != 0) fail_to_read();
    return result;
  }

  [[noreturn]] void fail_to_read() const {
    const std::error_code error = last_error();
    const bool relative_and_missing = error.value() == ENOENT && path_.is_relative();
    throw InputError("cannot read {}: {}{}", path_.string(), error.message(),
                     relative_and_missing ? " (paths are relative to the working folder)" : "");
  }

  Path path_;
  Descriptor descriptor_;
  int64_t recycled_at_ = 0;
};

class LocalFileSystem final : public FileSystem {
 public:
  std::unique_ptr<File> open(const Path& path, OpenMode mode) override {
    return std::make_unique<LocalFile>(path, mode);
  }

  bool exists(const Path& path) override {
    std::error_code unreachable;
    return std::filesystem::exists(path, unreachable);
  }

  std::vector<std::string> list(const Path& folder) override {
    std::vector<std::string> names;
    std::error_code error;
    for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
      names.push_back(entry.path().filename().string());
    }
    if (error && error != std::errc::no_such_file_or_directory) {
      throw InputError("cannot list {}: {}", folder.string(), error.message());
    }
    std::ranges::sort(names);
    return names;
  }

  void make_folders(const Path& folder) override {
    refuse_url(folder, "the folder");
    std::error_code error;
    std::filesystem::create_directories(folder, error);
    if (error) fail_to_write("create the folder", folder, error);
  }

  void rename(const Path& from, const Path& to) override {
    if (::rename(from.c_str(), to.c_str()) != 0) fail_to_write("rename a file to", to, last_error());
  }

  void remove_all(const Path& path) override {
    std::error_code error;
    std::filesystem::remove_all(path, error);
    if (error) fail_to_write("remove", path, error);
  }

  void sync_folder(const Path& folder) override {
    const Descriptor descriptor(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    // Some network and FUSE file systems cannot sync a folder, and say so with EINVAL.
    if (!descriptor || (::fsync(descriptor.get()) != 0 && errno != EINVAL)) {
      fail_to_write("sync", folder, last_error());
    }
  }

  std::optional<int64_t> free_bytes(const Path& folder) override {
    struct statfs volume{};
    // Some FUSE file systems claim to have no size, and others more bytes than can be counted.
    if (::statfs(folder.c_str(), &volume) != 0 || volume.f_blocks == 0) return std::nullopt;
    const double bytes = static_cast<double>(volume.f_bavail) *
                         static_cast<double>(volume.f_frsize > 0 ? volume.f_frsize : volume.f_bsize);
    return bytes < 0x1p62 ? std::optional(static_cast<int64_t>(bytes)) : std::nullopt;
  }
};

}  // namespace

FileSystem& local_files() {
  static LocalFileSystem files;
  return files;
}

// Matches "scheme:/", because Python's Path drops the second slash. The rest of a URL may hold a password, so
// the error does not show it.
void refuse_url(const Path& path, std::string_view subject) {
  const std::string& text = path.native();
  const size_t end =
      text.find_first_not_of("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789+-");
  if (end < 2 || end == std::string::npos || text.compare(end, 2, ":/") != 0) return;
  throw InputError(
      "{} is a URL ({}://), and must be a local path; use a disk or a mounted file system, and hub_model_id "
      "or zupload to send results to the Hub",
      subject, text.substr(0, end));
}

std::string file_stamp(const Path& path) {
  refresh_attributes(AT_FDCWD, path.c_str());
  struct stat status{};
  if (::lstat(path.c_str(), &status) != 0) return "";
  return fmt::format("{} {}.{:09}", status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
}

void require_size_within(const Path& path, int64_t size_bytes, int64_t limit_bytes) {
  if (size_bytes <= limit_bytes) return;
  throw InputError("{} has {}, and the limit for such a file is {}; check that it is the right file",
                   path.string(), format_bytes(size_bytes), format_bytes(limit_bytes));
}

std::string read_file(FileSystem& files, const Path& path, int64_t limit_bytes) {
  const auto file = files.open(path, OpenMode::read);
  const int64_t size = file->size();
  require_size_within(path, size, limit_bytes);
  return file->read_string(0, size);
}

void write_file(FileSystem& files, const Path& path, std::string_view contents) {
  const auto file = files.open(path, OpenMode::create);
  file->write_at(0, bytes_of(contents));
  file->sync();
}

}  // namespace zrun
