#pragma once

#include <array>

#include "core/numbers.h"

// The 8-bit block format of optimizer state, shared by all back ends and stored in checkpoints. A value is an
// fp32 number rounded to three mantissa bits, which gives a fixed logarithmic grid with eight points
// ("rungs") per power of two. A block stores the rung of its largest magnitude, and each element's level
// below that; level 0 is zero. All blocks share the grid, so decoding and encoding again is lossless.
namespace zrun {

struct Int8Block {
  // The fp32 bits of the top level. A set sign bit marks a signed block, where each code's top bit is its
  // sign and 127 levels remain.
  uint32_t scale;
  std::array<uint8_t, int8_block_elements> codes;
};
static_assert(sizeof(Int8Block) == int8_block_bytes);

namespace int8 {

constexpr uint32_t sign_bit = 0x80000000U;
constexpr uint32_t rung_shift = 20;
constexpr uint32_t nearest = 0x8000;  // Pass this as `noise` to round to the nearest level.

// Returns bits that sort like absolute values. NaN sorts last, and stays NaN when it is rounded up.
constexpr uint32_t magnitude(float value) {
  return std::min(std::bit_cast<uint32_t>(value) & ~sign_bit, 0x7fc00000U);
}

constexpr uint32_t scale_for(uint32_t largest_magnitude, bool is_signed) {
  constexpr uint32_t least_top_rung = 264;  // Keeps every level a normal number.
  const uint32_t rung = (largest_magnitude + (1U << rung_shift) - 1) >> rung_shift;
  return ((rung > least_top_rung ? rung : least_top_rung) << rung_shift) | (is_signed ? sign_bit : 0);
}

constexpr uint32_t top_level(uint32_t scale) { return (scale & sign_bit) != 0 ? 127 : 255; }
constexpr uint32_t rung_of_level_0(uint32_t scale) {
  return ((scale & ~sign_bit) >> rung_shift) - top_level(scale);
}

constexpr float decode(uint32_t code, uint32_t scale) {
  const uint32_t level = code & top_level(scale);
  const uint32_t bits = ((rung_of_level_0(scale) + level) << rung_shift) | ((code << 24) & scale & sign_bit);
  return std::bit_cast<float>(level == 0 ? 0 : bits);
}

// Rounds stochastically, with 16 bits of noise. In an unsigned block only zero becomes zero, because AdamW
// divides by the root of such values.
constexpr uint32_t encode(float value, uint32_t scale, uint32_t noise) {
  const uint32_t size = magnitude(value);
  const uint32_t least = (rung_of_level_0(scale) + 1) << rung_shift;
  const auto chance =
      static_cast<float>(static_cast<int32_t>((scale & sign_bit) != 0 ? noise : 0)) * 0x1p-16F;
  const uint32_t small_level = size > std::bit_cast<uint32_t>(std::bit_cast<float>(least) * chance) ? 1 : 0;
  const uint32_t level = size < least
                             ? small_level
                             : ((size + (noise << (rung_shift - 16))) >> rung_shift) - rung_of_level_0(scale);
  return level == 0 ? 0 : level | ((std::bit_cast<uint32_t>(value) & scale & sign_bit) >> 24);
}

}  // namespace int8
}  // namespace zrun
