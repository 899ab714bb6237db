#pragma once

#include <functional>

#include "checkpoint/torch/zip_format.h"
#include "core/file_system.h"

namespace zrun {

constexpr int64_t max_zip_directory_bytes = 16 * mebi;

// All of these throw an InputError that names `path`.

// Checks each entry of the central directory against its local header and data descriptor.
std::vector<ZipEntry> read_zip_directory(const File& file, const Path& path);

// Streams the entry through its CRC-32. `advance` is told the size of each piece.
void check_zip_entry(const File& file, const Path& path, const ZipEntry& entry,
                     const std::function<void(int64_t bytes)>& advance);

// The entry's contents.
std::string read_zip_entry(const File& file, const Path& path, const ZipEntry& entry, int64_t limit_bytes,
                           bool checks_crc = true);

}  // namespace zrun
