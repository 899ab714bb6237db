#include "core/quantized_weights.h"

#include <cmath>
#include <cstring>
#include <vector>

namespace zrun {
namespace {

using Values = std::span<const float>;

Values part_of(Values values, Range part) { return values.subspan(part.begin, part.size()); }

// The bits of magnitudes sort as integers do, and that loop vectorizes.
float largest_magnitude(Values values) {
  int32_t largest = 0;
  for (const float value : values) largest = std::max(largest, std::bit_cast<int32_t>(std::abs(value)));
  return std::bit_cast<float>(largest);
}

float inverse_of(float scale) { return 1 / std::max(scale, 1e-38F); }

template <size_t Levels>
constexpr std::array<float, Levels - 1> midpoints_of(const std::array<float, Levels>& levels) {
  std::array<float, Levels - 1> midpoints{};
  for (size_t i = 0; i < midpoints.size(); ++i) midpoints[i] = (levels[i] + levels[i + 1]) / 2;
  return midpoints;
}

// Writes the group's 32 bytes of codes, and returns its scale.
float quantize_nf4_group(Values values, uint8_t* codes) {
  static constexpr auto midpoints = midpoints_of(weight_levels.nf4);
  const float scale = largest_magnitude(values);
  const float inverse = inverse_of(scale);
  std::array<float, weight_group_elements> scaled{};
  std::ranges::transform(values, scaled.begin(), [&](float value) { return value * inverse; });
  std::array<int32_t, weight_group_elements> nearest{};
  for (size_t i = 0; i < scaled.size(); ++i) {
    for (const float midpoint : midpoints) nearest[i] += scaled[i] > midpoint ? 1 : 0;
  }
  for (size_t i = 0; i < nearest.size(); i += 2) {
    codes[i / 2] = static_cast<uint8_t>((nearest[i] << 4) | nearest[i + 1]);
  }
  return scale;
}

// For one nested group.
void quantize_twice(Values values, float offset, std::byte* bytes) {
  static constexpr auto midpoints = midpoints_of(weight_levels.scales);
  constexpr int64_t groups_in_block = traits_of(DType::nf4).block_elements / weight_group_elements;
  std::array<Nf4Block, nested_group_elements / traits_of(DType::nf4).block_elements> blocks{};
  std::vector<float> scales;
  for_each_chunk({0, std::ssize(values)}, weight_group_elements, [&](Range part) {
    const int64_t group = std::ssize(scales);
    uint8_t* codes =
        &blocks.at(group / groups_in_block).codes.at(group % groups_in_block * weight_group_elements / 2);
    scales.push_back(quantize_nf4_group(part_of(values, part), codes) - offset);
  });
  const float nested_scale = largest_magnitude(scales);
  for (int64_t group = 0; group < std::ssize(scales); ++group) {
    Nf4Block& block = blocks.at(group / groups_in_block);
    block.scale_codes.at(group % groups_in_block) = static_cast<uint8_t>(
        std::ranges::lower_bound(midpoints, scales[group] * inverse_of(nested_scale)) - midpoints.begin());
    block.nested_scale = nested_scale;
    block.offset = offset;
  }
  std::memcpy(bytes, blocks.data(), stored_bytes(DType::nf4, std::ssize(values)));
}

void quantize_once(Values values, std::byte* bytes) {
  Nf4F32ScaleBlock block{};
  block.scale = quantize_nf4_group(values, block.codes.data());
  std::memcpy(bytes, &block, sizeof block);
}

void quantize_to_int8(Values values, std::byte* bytes) {
  constexpr float top_level = 127;
  Int8WeightBlock block{{}, largest_magnitude(values) / top_level};
  const float inverse = std::isfinite(block.scale) ? inverse_of(block.scale) : 0;
  for (size_t i = 0; i < values.size() && inverse > 0; ++i) {
    // The sum has no bits below 1, so this rounds to nearest without a call.
    block.codes[i] = static_cast<int8_t>((values[i] * inverse) + 0x1.8p23F - 0x1.8p23F);
  }
  std::memcpy(bytes, &block, sizeof block);
}

using GroupLevels = std::array<float, weight_group_elements>;

template <size_t Bytes>
void read_levels(const std::array<uint8_t, Bytes>& codes, int first, GroupLevels& levels) {
  static constexpr auto pairs = [] {
    std::array<std::array<float, 2>, 256> table{};
    for (size_t byte = 0; byte < table.size(); ++byte) {
      table[byte] = {weight_levels.nf4[byte >> 4], weight_levels.nf4[byte & 15]};
    }
    return table;
  }();
  for (size_t i = 0; i < levels.size(); i += 2) {
    std::memcpy(&levels[i], pairs[codes[(first + i) / 2]].data(), 2 * sizeof(float));
  }
}

void read_levels(const std::array<int8_t, 256>& codes, int first, GroupLevels& levels) {
  std::copy_n(codes.begin() + first, levels.size(), levels.begin());
}

}  // namespace

double sum_of_group_scales(Values values) {
  double sum = 0;
  for_each_chunk({0, std::ssize(values)}, weight_group_elements,
                 [&](Range part) { sum += largest_magnitude(part_of(values, part)); });
  return sum;
}

void quantize(DType type, Values values, float offset, std::span<std::byte> bytes) {
  expect(is_quantized_weight(type) && std::ssize(bytes) == stored_bytes(type, std::ssize(values)),
         "room for exactly these weights");
  const int64_t step = type == DType::nf4 ? nested_group_elements : traits_of(type).block_elements;
  for_each_chunk({0, std::ssize(values)}, step, [&](Range part) {
    std::byte* out = bytes.data() + stored_bytes(type, part.begin);
    if (type == DType::nf4) return quantize_twice(part_of(values, part), offset, out);
    if (type == DType::nf4_f32_scales) return quantize_once(part_of(values, part), out);
    quantize_to_int8(part_of(values, part), out);
  });
}

void dequantize(DType type, std::span<const std::byte> bytes, std::span<float> values) {
  visit_weight_blocks(type, bytes.data(), [&]<class Block>(const Block* blocks) {
    constexpr int64_t size = traits_of(Block::type).block_elements;
    for_each_chunk({0, std::ssize(values)}, weight_group_elements, [&](Range part) {
      const Block& block = blocks[part.begin / size];
      const auto first = static_cast<int>(part.begin % size);
      const float scale = block.scale_at(first, weight_levels);
      GroupLevels levels;
      read_levels(block.codes, first, levels);
      for (int64_t i = 0; i < part.size(); ++i) values[part.begin + i] = levels[i] * scale;
    });
  });
}

}  // namespace zrun
