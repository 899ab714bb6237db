#include "hub_upload/xet/xorb.h"

#include "hub_upload/xet/gear_table.h"

namespace zrun::xet {
namespace {

// Older bytes have been shifted out of the hash, so most of a chunk's minimum length can be skipped.
constexpr int64_t window_bytes = 64;
constexpr int64_t unrolled_bytes = 16;

uint64_t roll(uint64_t hash, std::byte next) {
  return (hash << 1) + gear_table[std::to_integer<size_t>(next)];
}

bool ends_chunk(uint64_t hash) { return hash < uint64_t{1} << 48; }

}  // namespace

// The two loads per byte are the bottleneck, so searching several ranges at once, even in vector lanes, is no
// faster on Zen 3.
int64_t first_chunk_size(std::span<const std::byte> bytes) {
  const int64_t limit = std::min<int64_t>(std::ssize(bytes), max_chunk_bytes);
  if (limit <= min_chunk_bytes) return limit;
  uint64_t hash = 0;
  int64_t size = min_chunk_bytes - window_bytes;
  while (size < min_chunk_bytes) hash = roll(hash, bytes[size++]);
  for (; size + unrolled_bytes <= limit; size += unrolled_bytes) {
#pragma GCC unroll unrolled_bytes
    for (int64_t i = 0; i < unrolled_bytes; ++i) {
      if (ends_chunk(hash)) return size + i;
      hash = roll(hash, bytes[size + i]);
    }
  }
  while (size < limit && !ends_chunk(hash)) hash = roll(hash, bytes[size++]);
  return size;
}

}  // namespace zrun::xet
