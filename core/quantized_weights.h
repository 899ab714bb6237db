#pragma once

#include <array>

#include "core/numbers.h"

// The block formats of quantized frozen weights, shared by all back ends. A weight is a level times the scale
// of its group. The NF4 formats hold the same numbers as bitsandbytes, but each block is self-contained, so
// that a tensor can be sharded between any two blocks.
namespace zrun {

constexpr int64_t weight_group_elements = 64;
// Double quantization gives every 256 groups one scale for their scales.
constexpr int64_t nested_group_elements = 256 * weight_group_elements;

struct WeightLevels {
  std::array<float, 16> nf4;
  std::array<float, 256> scales;
};

// Both tables are bitsandbytes'. The second is its signed "dynamic" map: for each power of ten from 1e-6 to
// 1, the midpoints of 1, 2, 4, ... 64 equal steps from 0.1 to 1. The roundings are those of torch.linspace.
constexpr WeightLevels make_weight_levels() {
  WeightLevels levels{{-1.0F, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F,
                       -0.28444138169288635F, -0.18477343022823334F, -0.09105003625154495F, 0.0F,
                       0.07958029955625534F, 0.16093020141124725F, 0.24611230194568634F, 0.33791524171829224F,
                       0.44070982933044434F, 0.5626170039176941F, 0.7229568362236023F, 1.0F},
                      {}};
  int steps = 1;
  for (const float power : {1e-6F, 1e-5F, 1e-4F, 1e-3F, 1e-2F, 1e-1F, 1.0F}) {
    const double step = (1 - 0.1F) / static_cast<float>(steps);
    const auto bound = [&](int i) {
      return static_cast<float>(i < (steps + 1) / 2 ? 0.1F + (step * i) : 1 - (step * (steps - i)));
    };
    for (int i = 0; i < steps; ++i) {
      const float level = power * ((bound(i) + bound(i + 1)) / 2);
      levels.scales[127 + steps + i] = level;
      levels.scales[127 - steps - i] = -level;
    }
    steps *= 2;
  }
  levels.scales.back() = 1;
  return levels;
}

inline constexpr WeightLevels weight_levels = make_weight_levels();

// The first of two elements is in the high half of their byte.
template <size_t Bytes>
constexpr float nf4_level(const std::array<uint8_t, Bytes>& codes, int index, const WeightLevels& levels) {
  return levels.nf4[(codes[index / 2] >> (index % 2 == 0 ? 4 : 0)) & 15];
}

struct Nf4Block {
  static constexpr DType type = DType::nf4;

  constexpr float level(int index, const WeightLevels& levels) const {
    return nf4_level(codes, index, levels);
  }
  constexpr float scale_at(int index, const WeightLevels& levels) const {
    return (levels.scales[scale_codes[index / weight_group_elements]] * nested_scale) + offset;
  }

  std::array<uint8_t, 2048> codes;
  std::array<uint8_t, 64> scale_codes;
  float nested_scale;
  float offset;  // The mean of the whole tensor's scales.
};

struct Nf4F32ScaleBlock {
  static constexpr DType type = DType::nf4_f32_scales;

  constexpr float level(int index, const WeightLevels& levels) const {
    return nf4_level(codes, index, levels);
  }
  constexpr float scale_at(int /*index*/, const WeightLevels& /*levels*/) const { return scale; }

  std::array<uint8_t, 32> codes;
  float scale;
};

struct Int8WeightBlock {
  static constexpr DType type = DType::int8_weights;

  constexpr float level(int index, const WeightLevels& /*levels*/) const { return codes[index]; }
  constexpr float scale_at(int /*index*/, const WeightLevels& /*levels*/) const { return scale; }

  std::array<int8_t, 256> codes;
  float scale;
};

// Calls visit(const Block*) with `data` as the blocks of this type.
template <class Visit>
void visit_weight_blocks(DType type, const std::byte* data, const Visit& visit) {
  const auto as = [&]<class Block>(const Block* blocks) {
    static_assert(sizeof(Block) == traits_of(Block::type).block_bytes);
    visit(blocks);
  };
  switch (type) {
    case DType::nf4: return as(reinterpret_cast<const Nf4Block*>(data));
    case DType::nf4_f32_scales: return as(reinterpret_cast<const Nf4F32ScaleBlock*>(data));
    case DType::int8_weights: return as(reinterpret_cast<const Int8WeightBlock*>(data));
    default: break_rule("a quantized type");
  }
}

// A group's scale is its largest magnitude.
double sum_of_group_scales(std::span<const float> values);

// `values` must start at a multiple of nested_group_elements in their tensor, and end at one or at the
// tensor's end. Only DType::nf4 uses `offset`, which is the mean of that tensor's group scales.
void quantize(DType type, std::span<const float> values, float offset, std::span<std::byte> bytes);
void dequantize(DType type, std::span<const std::byte> bytes, std::span<float> values);

}  // namespace zrun
