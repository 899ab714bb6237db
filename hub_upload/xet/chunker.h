#pragma once

#include <span>

#include "core/numbers.h"

namespace zrun::xet {

constexpr int64_t min_chunk_bytes = 8 * kibi;
constexpr int64_t max_chunk_bytes = 128 * kibi;

// The length of the chunk that starts `bytes`, which must hold max_chunk_bytes or reach the end of the file.
int64_t first_chunk_size(std::span<const std::byte> bytes);

}  // namespace zrun::xet
