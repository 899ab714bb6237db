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
  // Only advice: the disk may start on these bytes now, which leaves less for sync().
  virtual void begin_sync(Range /*bytes*/) {}
};

enum class OpenMode {
  read,
  create,  // Empties a file that exists.
  update,  // Writes into a file that exists, while other hosts may write other bytes of it.
};

// The seam through which results reach the disk, so that tests can fail any one operation.
// A file that cannot be read is an InputError; one that cannot be written is a SystemError.
class FileSystem {
 public:
  virtual ~FileSystem() = default;
  virtual std::unique_ptr<File> open(const Path& path, OpenMode mode) = 0;
  virtual bool exists(const Path& path) = 0;
  // Sorted names; none if the folder is missing.
  virtual std::vector<std::string> list(const Path& folder) = 0;
  virtual void make_folders(const Path& folder) = 0;
  virtual void rename(const Path& from, const Path& to) = 0;
  virtual void remove_all(const Path& path) = 0;
  // Makes the folder's entries survive a power loss.
  virtual void sync_folder(const Path& folder) = 0;
  // Nothing if the file system does not say.
  virtual std::optional<int64_t> free_bytes(const Path& folder) = 0;
};

FileSystem& local_files();

inline std::span<const std::byte> bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }

// Throws an InputError for a path such as s3://bucket/run, which would otherwise name a local folder "s3:".
void refuse_url(const Path& path, std::string_view subject);

// A file's size and time of change, which show whether it is still the one that was seen before. Renaming
// keeps them. Empty if the file is missing.
std::string file_stamp(const Path& path);

void require_size_within(const Path& path, int64_t size_bytes, int64_t limit_bytes);

std::string read_file(FileSystem& files, const Path& path, int64_t limit_bytes);

// Writes and syncs the file, but not its folder.
void write_file(FileSystem& files, const Path& path, std::string_view contents);

}  // namespace zrun
