#pragma once

#include <array>
#include <span>

#include "hub_upload/xet/hashes.h"

namespace zrun::xet {

constexpr int64_t min_chunk_bytes = 8 * kibi;
constexpr int64_t max_chunk_bytes = 128 * kibi;

// The length of the chunk that starts `bytes`, which must hold max_chunk_bytes or reach the end of the file.
int64_t first_chunk_size(std::span<const std::byte> bytes);

using ByteGroups = std::array<std::span<const std::byte>, 4>;

// Group i gets the bytes at offsets i, i + 4, i + 8 and so on, which separates the exponents of floats from
// their noisy mantissas. The groups are stored in `room`, which must be as large as `bytes`.
ByteGroups group_bytes(std::span<const std::byte> bytes, std::span<std::byte> room);

// A xorb closes when its next chunk would take it past this many uncompressed bytes. The Hub can only tell
// which xorbs have arrived if every run cuts the same ones, so this must never change.
constexpr int64_t max_xorb_bytes = 8 * mebi;

// Room for the 8-byte headers of as many chunks as a xorb can have.
constexpr int64_t xorb_headroom_bytes = 8 * (max_xorb_bytes / min_chunk_bytes + 1);

// Turns the chunks, whose bytes lie end to end from xorb_headroom_bytes on, into a request body at the start
// of the same buffer, compressed where that pays. Returns the body's length. Threads may call it at once.
int64_t encode_xorb_in_place(std::span<std::byte> buffer, std::span<const Chunk> chunks);

}  // namespace zrun::xet
