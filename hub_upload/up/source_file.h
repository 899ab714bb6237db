#pragma once

#include <memory>
#include <optional>
#include <string>

#include "core/file_system.h"
#include "core/hash.h"
#include "hub_upload/known_digests.h"
#include "hub_upload/net/http.h"
#include "hub_upload/net/tasks.h"

namespace zrun::hub {

// Writing to a file or replacing it alters its stamp, even if its modification time is put back.
struct Stamp {
  int64_t size = 0;
  uint64_t inode = 0;
  int64_t modified_ns = 0;
  int64_t changed_ns = 0;
  bool operator==(const Stamp&) const = default;
};

Stamp stamp_of(const Path& path);

// How much longer a file must stay as it is to have been quiet for `quiet_s`. At most `quiet_s`.
double time_until_quiet_s(const Stamp& stamp, double quiet_s);

class FileChanged : public Error {
 public:
  explicit FileChanged(const Path& path);
};

// One version of a local file, as its stamp describes it.
struct SourceFile {
  Path path;
  std::string path_in_repo;
  Stamp stamp;
  // Both belong to the upload's options.
  const KnownDigests* digests = nullptr;
  const std::string* text = nullptr;  // The content of a file that is not on disk.

  bool has_changed() const { return text == nullptr && stamp_of(path) != stamp; }
  // If this returns, everything read so far belongs to the stamped version.
  void require_unchanged() const;

  // Reading a range that has been truncated throws FileChanged. Only a CheckedReader checks the digests.
  std::unique_ptr<File> open(const Stop& stop) const;

  std::string read_start(int64_t max_bytes, const Stop& stop) const;

  // The body withholds its last bytes if the file has changed or is damaged, so that no server stores it.
  HttpBody body(const File& opened, Range range) const;
};

class ReadOnlyFile : public File {
 public:
  void write_at(int64_t /*offset*/, std::span<const std::byte> /*bytes*/) final {
    break_rule("an upload to leave its files alone");
  }
  void sync() final {}
};

// Reads one range of a source file sequentially, and may restart at its beginning. If the source has digests,
// it hashes exactly the bytes that it returns, and the last read of the range throws DamagedFile if any were
// wrong.
class CheckedReader final : public ReadOnlyFile {
 public:
  CheckedReader(const SourceFile& source, const File& opened, Range range)
      : source_(source), opened_(opened), range_(range) {}

  int64_t size() const override { return opened_.size(); }
  void read_at(int64_t offset, std::span<std::byte> bytes) const override;

 private:
  struct Cursor {
    size_t piece = 0;
    int64_t offset = 0;
    Sha256 hash;
  };

  int64_t start_of(size_t piece) const;
  void take(Cursor& cursor, std::span<const std::byte> bytes) const;
  void hash_from_disk(Cursor& cursor, int64_t end) const;

  const SourceFile& source_;
  const File& opened_;
  Range range_;
  mutable std::optional<Cursor> cursor_;
};

}  // namespace zrun::hub
