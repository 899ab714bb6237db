#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/numbers.h"

namespace zrun {

using Path = std::filesystem::path;

class File {
 public:
  virtual ~File() = default;
  virtual int64_t size() const = 0;
  // Fills all of `bytes`, or throws.
  virtual void read_at(int64_t offset, std::span<std::byte> bytes) const = 0;
  virtual void write_at(int64_t offset, std::span<const std::byte> bytes) = 0;
  virtual void sync() = 0;
  // A hint to start flushing these bytes now, which makes sync() faster.
  virtual void begin_sync(Range /*bytes*/) {}

  std::string read_string(int64_t offset, int64_t count) const {
    std::string bytes(count, '\0');
    read_at(offset, std::as_writable_bytes(std::span(bytes)));
    return bytes;
  }
};

enum class OpenMode {
  read,
  create,  // Empties a file that exists.
  update,  // Writes into a file that exists, while other hosts may write other bytes of it.
};

// All results are written through this interface, so that tests can make any one operation fail. A failed
// read throws an InputError, and a failed write a SystemError.
class FileSystem {
 public:
  virtual ~FileSystem() = default;
  virtual std::unique_ptr<File> open(const Path& path, OpenMode mode) = 0;
  virtual bool exists(const Path& path) = 0;
  // Returns the sorted names of the entries, or an empty list if the folder is missing.
  virtual std::vector<std::string> list(const Path& folder) = 0;
  virtual void make_folders(const Path& folder) = 0;
  virtual void rename(const Path& from, const Path& to) = 0;
  virtual void remove_all(const Path& path) = 0;
  // Makes the folder's entries survive a power loss.
  virtual void sync_folder(const Path& folder) = 0;
  // Returns nullopt if the file system does not report its free space.
  virtual std::optional<int64_t> free_bytes(const Path& folder) = 0;
};

FileSystem& local_files();

inline std::span<const std::byte> bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }

// Throws an InputError for a path such as s3://bucket/run, which would otherwise name a local folder "s3:".
void refuse_url(const Path& path, std::string_view subject);

// A file's size and modification time, for detecting that it has changed. Renaming does not affect the stamp.
// Empty if the file is missing.
std::string file_stamp(const Path& path);

void require_size_within(const Path& path, int64_t size_bytes, int64_t limit_bytes);

std::string read_file(FileSystem& files, const Path& path, int64_t limit_bytes);

// Writes and syncs the file, but not its folder.
void write_file(FileSystem& files, const Path& path, std::string_view contents);

}  // namespace zrun
