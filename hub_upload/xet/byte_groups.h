#pragma once

#include <array>
#include <span>

#include "core/numbers.h"

namespace zrun::xet {

using ByteGroups = std::array<std::span<const std::byte>, 4>;

// Group i gets the bytes at offsets i, i + 4, i + 8 and so on, which separates the exponents of floats from
// their noisy mantissas. The groups are stored in `room`, which must be as large as `bytes`.
ByteGroups group_bytes(std::span<const std::byte> bytes, std::span<std::byte> room);

}  // namespace zrun::xet
