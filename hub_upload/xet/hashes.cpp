#include "hub_upload/xet/hashes.h"

#include <fmt/format.h>

#include <iterator>

namespace zrun::xet {
namespace {

// From the Xet specification in huggingface/hub-docs (Apache-2.0).
constexpr Blake3Key chunk_key{0x66, 0x97, 0xf5, 0x77, 0x5b, 0x95, 0x50, 0xde, 0x31, 0x35, 0xcb,
                              0xac, 0xa5, 0x97, 0x18, 0x1c, 0x9d, 0xe4, 0x21, 0x10, 0x9b, 0xeb,
                              0x2b, 0x58, 0xb4, 0xd0, 0xb0, 0x4b, 0x93, 0xad, 0xf2, 0x29};
constexpr Blake3Key node_key{0x01, 0x7e, 0xc5, 0xc7, 0xa5, 0x47, 0x29, 0x96, 0xfd, 0x94, 0x66,
                             0x66, 0xb4, 0x8a, 0x02, 0xe6, 0x5d, 0xdd, 0x53, 0x6f, 0x37, 0xc7,
                             0x6d, 0xd2, 0xf8, 0x63, 0x52, 0xe6, 0x4a, 0x53, 0x71, 0x3f};
constexpr Blake3Key verification_key{0x7f, 0x18, 0x57, 0xd6, 0xce, 0x56, 0xed, 0x66, 0x12, 0x7f, 0xf9,
                                     0x13, 0xe7, 0xa5, 0xc3, 0xf3, 0xa4, 0xcd, 0x26, 0xd5, 0xb5, 0xdb,
                                     0x49, 0xe6, 0x41, 0x24, 0x98, 0x7f, 0x28, 0xfb, 0x94, 0xc3};
constexpr Blake3Key file_key{};

using Levels = std::vector<std::vector<Chunk>>;

// The hashes choose where groups end, so an insertion changes only the nodes above it.
bool is_complete(std::span<const Chunk> group) {
  return group.size() == 9 || (group.size() >= 3 && std::to_integer<int>(group.back().hash[24]) % 4 == 0);
}

Chunk take_parent(std::vector<Chunk>& group) {
  fmt::basic_memory_buffer<char, 1024> lines;
  int64_t size = 0;
  for (const Chunk& member : group) {
    fmt::format_to(std::back_inserter(lines), "{} : {}\n", to_text(member.hash), member.size);
    size += member.size;
  }
  group.clear();
  return {keyed_blake3(node_key, std::as_bytes(std::span(lines.data(), lines.size()))), size};
}

void add_node(Levels& levels, size_t level, const Chunk& node) {
  if (level == levels.size()) levels.emplace_back();
  levels[level].push_back(node);
  if (is_complete(levels[level])) add_node(levels, level + 1, take_parent(levels[level]));
}

Hash take_root(Levels& levels) {
  if (levels.empty()) return {};
  for (size_t level = 0; level + 1 < levels.size() || levels[level].size() > 1; ++level) {
    if (!levels[level].empty()) add_node(levels, level + 1, take_parent(levels[level]));
  }
  const Hash root = levels.back().front().hash;
  levels.clear();
  return root;
}

}  // namespace

std::string to_text(const Hash& hash) {
  const auto words = std::bit_cast<std::array<uint64_t, 4>>(hash);
  return fmt::format("{:016x}{:016x}{:016x}{:016x}", words[0], words[1], words[2], words[3]);
}

Chunk hash_chunk(std::span<const std::byte> bytes) {
  return {keyed_blake3(chunk_key, bytes), std::ssize(bytes)};
}

Hash xorb_hash(std::span<const Chunk> chunks) {
  Levels levels;
  for (const Chunk& chunk : chunks) add_node(levels, 0, chunk);
  return take_root(levels);
}

Hash verification_hash(std::span<const Chunk> chunks) {
  std::vector<Hash> hashes(chunks.size());
  std::ranges::transform(chunks, hashes.begin(), &Chunk::hash);
  return keyed_blake3(verification_key, std::as_bytes(std::span(hashes)));
}

void FileHasher::add(std::span<const Chunk> chunks) {
  for (const Chunk& chunk : chunks) add_node(ungrouped_by_level_, 0, chunk);
}

Hash FileHasher::finish() {
  if (ungrouped_by_level_.empty()) return {};
  return keyed_blake3(file_key, take_root(ungrouped_by_level_));
}

}  // namespace zrun::xet
