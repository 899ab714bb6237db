#pragma once

#include <array>
#include <span>

#include "core/numbers.h"

namespace zrun::xet {

using Blake3Key = std::array<std::uint8_t, 32>;

std::array<std::byte, 32> keyed_blake3(const Blake3Key& key, std::span<const std::byte> bytes);

}  // namespace zrun::xet
