#pragma once

#include <functional>

#include "core/file_system.h"

// Zip archives as torch.save writes them.
namespace zrun {

// A file that an archive stores without compression.
struct ZipEntry {
  std::string name;
  int64_t header_offset = 0;
  Range bytes;  // From the start of the archive.
  uint32_t crc = 0;
};

namespace zip {

constexpr uint32_t local_signature = 0x04034b50;
constexpr uint32_t descriptor_signature = 0x08074b50;
constexpr uint32_t central_signature = 0x02014b50;
constexpr uint32_t end64_signature = 0x06064b50;
constexpr uint32_t locator_signature = 0x07064b50;
constexpr uint32_t end_signature = 0x06054b50;

// The records' fixed parts.
constexpr int64_t local_bytes = 30;
constexpr int64_t end64_bytes = 56;
constexpr int64_t locator_bytes = 20;
constexpr int64_t end_bytes = 22;

constexpr uint16_t zip64_field = 1;
// In place of a number that a zip64 field or record holds.
constexpr uint32_t in_zip64 = 0xffffffff;
constexpr uint16_t count_in_zip64 = 0xffff;

}  // namespace zip

constexpr int64_t max_zip_directory_bytes = 16 * mebi;

// The next three functions throw an InputError that names `path`.

// Checks each entry of the central directory against its local header and data descriptor.
std::vector<ZipEntry> read_zip_directory(const File& file, const Path& path);

// Streams the entry through its CRC-32. `advance` is told the size of each piece.
void check_zip_entry(const File& file, const Path& path, const ZipEntry& entry,
                     const std::function<void(int64_t bytes)>& advance);

// The entry's contents.
std::string read_zip_entry(const File& file, const Path& path, const ZipEntry& entry, int64_t limit_bytes,
                           bool checks_crc = true);

// Streams entries into an empty file, without compression and on 64-byte boundaries, as torch.save does.
// Every entry has zip64 fields, so small files take the same path as those above 4 GiB.
class ZipWriter {
 public:
  explicit ZipWriter(File& file) : file_(file) {}

  // Ends the previous entry and starts a new one.
  void begin(std::string name);
  void append(std::span<const std::byte> bytes);
  void finish();

 private:
  void end_entry();

  File& file_;
  std::optional<ZipEntry> entry_;
  int64_t size_ = 0;
  int64_t entries_ = 0;
  std::string directory_;
};

}  // namespace zrun
