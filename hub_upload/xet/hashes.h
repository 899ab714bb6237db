#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "core/numbers.h"

namespace zrun::xet {

using Blake3Key = std::array<std::uint8_t, 32>;

std::array<std::byte, 32> keyed_blake3(const Blake3Key& key, std::span<const std::byte> bytes);

using Hash = std::array<std::byte, 32>;

// The text form in URLs and JSON: four little-endian 64-bit words in hex.
std::string to_text(const Hash& hash);

// A chunk, or a node of the tree above chunks.
struct Chunk {
  Hash hash;
  int64_t size;
  bool operator==(const Chunk&) const = default;
};

Chunk hash_chunk(std::span<const std::byte> bytes);

Hash xorb_hash(std::span<const Chunk> chunks);

// Proves that the sender of a term knows its chunks.
Hash verification_hash(std::span<const Chunk> chunks);

// A file's hash from its chunks in order, in memory that grows with the logarithm of their number.
class FileHasher {
 public:
  void add(std::span<const Chunk> chunks);
  Hash finish();

 private:
  std::vector<std::vector<Chunk>> ungrouped_by_level_;
};

// CRC-64/NVME, by which storage checks the body of a xorb.
uint64_t crc64_nvme(std::span<const std::byte> bytes);

}  // namespace zrun::xet
