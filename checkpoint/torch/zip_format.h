#pragma once

#include <string>

#include "core/numbers.h"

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
}  // namespace zrun
