#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "core/error.h"

namespace zrun {

using std::int32_t;
using std::int64_t;
using std::size_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;

static_assert(std::endian::native == std::endian::little, "file formats are written straight from memory");

// f16 occurs in files only. int8 stores AdamW's moments, in the blocks of core/int8_blocks.h.
// The types after it store frozen weights, in the blocks of core/quantized_weights.h.
enum class DType { f32, bf16, f16, i32, int8, nf4, nf4_f32_scales, int8_weights };

constexpr int64_t int8_block_elements = 256;
constexpr int64_t int8_block_bytes = 260;

// Elements are stored in blocks. A plain type has blocks of one element.
struct TypeTraits {
  std::string_view name;  // As spelled in messages, configs and the names of shard files.
  int64_t block_elements;
  int64_t block_bytes;
};

// In the order of DType.
inline constexpr std::array type_table{TypeTraits{"fp32", 1, 4},
                                       TypeTraits{"bf16", 1, 2},
                                       TypeTraits{"fp16", 1, 2},
                                       TypeTraits{"int32", 1, 4},
                                       TypeTraits{"int8", int8_block_elements, int8_block_bytes},
                                       TypeTraits{"NF4", 4096, 2120},
                                       TypeTraits{"NF4 without double quantization", 64, 36},
                                       TypeTraits{"int8", 256, 260}};

constexpr const TypeTraits& traits_of(DType type) { return type_table.at(static_cast<size_t>(type)); }
constexpr std::string_view type_name(DType type) { return traits_of(type).name; }

constexpr bool is_quantized_weight(DType type) { return type >= DType::nf4; }

constexpr int64_t kibi = int64_t{1} << 10;
constexpr int64_t mebi = int64_t{1} << 20;
constexpr int64_t gibi = int64_t{1} << 30;

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

constexpr int64_t stored_bytes(DType type, int64_t elements) {
  const TypeTraits& traits = traits_of(type);
  // Kernels call this for every row, so plain types skip the division.
  return (traits.block_elements == 1 ? elements : ceil_div(elements, traits.block_elements)) *
         traits.block_bytes;
}

// For plain types only: an element of a quantized block has no size of its own.
constexpr int64_t element_bytes(DType type) {
  if (traits_of(type).block_elements != 1) break_rule("a type that is not stored in blocks");
  return traits_of(type).block_bytes;
}

// ceil(share * count), but 0.07 of 100 is 7, although 0.07 * 100 is a little more in floating point.
int64_t ceil_share(double share, int64_t count);

// The half-open interval [begin, end).
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  constexpr int64_t size() const { return end - begin; }
  constexpr bool empty() const { return end == begin; }
  constexpr Range shifted(int64_t by) const { return {begin + by, end + by}; }
  constexpr Range overlap(Range other) const {
    const int64_t first = std::max(begin, other.begin);
    return {first, std::max(first, std::min(end, other.end))};
  }
  constexpr bool operator==(const Range&) const = default;
};

// Calls visit(Range) on consecutive parts of `whole`, each but the last `size` long.
template <class Visit>
constexpr void for_each_chunk(Range whole, int64_t size, Visit visit) {
  for (int64_t begin = whole.begin; begin < whole.end; begin += size) {
    visit(Range{begin, std::min(begin + size, whole.end)});
  }
}

struct Bf16 {
  uint16_t bits;
};

constexpr float widen(float value) { return value; }
constexpr float widen(Bf16 value) { return std::bit_cast<float>(uint32_t{value.bits} << 16); }

// Ties go to even. NaN is handled apart, because the rounding carry could turn it into zero.
constexpr Bf16 round_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  const uint32_t rounded = is_nan ? bits | 0x00400000U : bits + 0x7fffU + ((bits >> 16) & 1U);
  return {static_cast<uint16_t>(rounded >> 16)};
}

// Host-side conversions between floats and the bytes of as many elements of `type`.
void decode_floats(DType type, std::span<const std::byte> bytes, std::span<float> values);
void encode_floats(DType type, std::span<const float> values, std::span<std::byte> bytes);

}  // namespace zrun
