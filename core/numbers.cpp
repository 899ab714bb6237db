#include "core/numbers.h"

#include <cmath>
#include <cstring>

#include "core/error.h"
#include "core/int8_blocks.h"
#include "core/quantized_weights.h"

namespace zrun {
namespace {

float widen_f16(uint16_t half) {
  const uint32_t sign = (half & 0x8000U) << 16;
  const uint32_t magnitude = (half & 0x7fffU) << 13;
  if ((half & 0x7c00U) == 0x7c00U) return std::bit_cast<float>(sign | 0x7f800000U | magnitude);
  const bool subnormal = (half & 0x7c00U) == 0;
  const float value = subnormal ? static_cast<float>(half & 0x3ffU) * 0x1p-24F
                                : std::bit_cast<float>(magnitude + (112U << 23));
  return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(value));
}

// Ties go to even.
uint16_t round_to_f16(float value) {
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 16) & 0x8000U;
  const float size = std::abs(value);
  if (!(size < 65520)) return static_cast<uint16_t>(sign | (std::isnan(value) ? 0x7e00U : 0x7c00U));
  if (size < 0x1p-14F) {
    return static_cast<uint16_t>(sign | static_cast<uint32_t>(std::nearbyint(size * 0x1p24F)));
  }
  const uint32_t bits = std::bit_cast<uint32_t>(size) - (112U << 23);
  return static_cast<uint16_t>(sign | ((bits + 0xfffU + ((bits >> 13) & 1U)) >> 13));
}

uint16_t load_half(const std::byte* bytes, size_t index) {
  uint16_t half = 0;
  std::memcpy(&half, bytes + (2 * index), sizeof half);
  return half;
}

void decode_blocks(const std::byte* bytes, std::span<float> values) {
  for_each_chunk({0, std::ssize(values)}, int8_block_elements, [&](Range part) {
    Int8Block block{};
    std::memcpy(&block, bytes + stored_bytes(DType::int8, part.begin), sizeof block);
    for (int64_t i = 0; i < part.size(); ++i) {
      values[part.begin + i] = int8::decode(block.codes[i], block.scale);
    }
  });
}

void encode_blocks(std::span<const float> values, std::byte* bytes) {
  for_each_chunk({0, std::ssize(values)}, int8_block_elements, [&](Range part) {
    const std::span<const float> own = values.subspan(part.begin, part.size());
    uint32_t largest = 0;
    for (const float value : own) largest = std::max(largest, int8::magnitude(value));
    Int8Block block{
        int8::scale_for(largest, std::ranges::any_of(own, [](float value) { return value < 0; }))};
    for (size_t i = 0; i < own.size(); ++i) {
      block.codes[i] = static_cast<uint8_t>(int8::encode(own[i], block.scale, int8::nearest));
    }
    std::memcpy(bytes + stored_bytes(DType::int8, part.begin), &block, sizeof block);
  });
}

}  // namespace

int64_t ceil_share(double share, int64_t count) {
  return static_cast<int64_t>(std::ceil(share * static_cast<double>(count) * (1 - 0x1p-50)));
}

void decode_floats(DType type, std::span<const std::byte> bytes, std::span<float> values) {
  expect(type != DType::i32 && std::ssize(bytes) == stored_bytes(type, std::ssize(values)),
         "as many floats as stored elements");
  if (type == DType::f32) {
    std::ranges::copy(bytes, std::as_writable_bytes(values).begin());
  } else if (is_quantized_weight(type)) {
    dequantize(type, bytes, values);
  } else if (type == DType::int8) {
    decode_blocks(bytes.data(), values);
  } else if (type == DType::bf16) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = widen(Bf16{load_half(bytes.data(), i)});
  } else {
    for (size_t i = 0; i < values.size(); ++i) values[i] = widen_f16(load_half(bytes.data(), i));
  }
}

void encode_floats(DType type, std::span<const float> values, std::span<std::byte> bytes) {
  expect(type != DType::i32 && std::ssize(bytes) == stored_bytes(type, std::ssize(values)),
         "room for exactly these floats");
  if (type == DType::int8) return encode_blocks(values, bytes.data());
  if (is_quantized_weight(type)) {
    const auto groups = static_cast<double>(ceil_div(std::ssize(values), weight_group_elements));
    return quantize(type, values, static_cast<float>(sum_of_group_scales(values) / groups), bytes);
  }
  if (type == DType::f32) {
    std::ranges::copy(std::as_bytes(values), bytes.begin());
    return;
  }
  for (size_t i = 0; i < values.size(); ++i) {
    const uint16_t rounded = type == DType::f16 ? round_to_f16(values[i]) : round_to_bf16(values[i]).bits;
    std::memcpy(bytes.data() + (2 * i), &rounded, sizeof rounded);
  }
}

}  // namespace zrun
