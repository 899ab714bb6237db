// Operations that write weights: the fused AdamW update and random initial values.

#include <array>
#include <numbers>

#include "core/int8_blocks.h"

#include "compute/element_math.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "compute/cpu/optimizer.cpp"
#include <hwy/foreach_target.h>

#include "compute/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace zrun::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE void store_rounded(float& to, float value, uint32_t /*noise*/) { to = value; }
HWY_INLINE void store_rounded(Bf16& to, float value, uint32_t noise) {
  to.bits = round_stochastically(value, noise).bits;
}

// The arithmetic is shared with other back ends as scalar code, so the compiler vectorises this loop, once
// for each instruction set.
template <class Weight, class Moment>
void update_elements(const op::AdamW& op, Weight* weights, Range range) {
  const float* gradient = op.gradient.row<float>();
  auto* exp_avg = op.exp_avg.row<Moment>();
  auto* exp_avg_sq = op.exp_avg_sq.row<Moment>();
  const AdamWCoefficients coefficients = op.coefficients;
  const uint64_t key = op.random_key;
  const auto first = static_cast<uint32_t>(op.first_element);
#pragma omp simd
  for (int64_t i = range.begin; i < range.end; ++i) {
    const AdamWElement next =
        adamw_update({widen(weights[i]), widen(exp_avg[i]), widen(exp_avg_sq[i])}, gradient[i], coefficients);
    const RandomBits noise = random_bits(key, first + static_cast<uint32_t>(i));
    store_rounded(weights[i], next.weight, noise.first >> 16);
    store_rounded(exp_avg[i], next.exp_avg, noise.second >> 16);
    store_rounded(exp_avg_sq[i], next.exp_avg_sq, noise.second & 0xffffU);
  }
}

template <class Weight>
void update_weights(const op::AdamW& op, Weight* weights, Range range) {
  if (op.exp_avg.type == DType::bf16) {
    update_elements<Weight, Bf16>(op, weights, range);
  } else {
    update_elements<Weight, float>(op, weights, range);
  }
}

void take_edits_into_master(const op::AdamW& op, Range range) {
  auto* master = op.master.row<float>();
  const auto* weights = op.weights.row<Bf16>();
#pragma omp simd
  for (int64_t i = range.begin; i < range.end; ++i) {
    master[i] = master_unless_edited(master[i], widen(weights[i]));
  }
}

void update_range(const op::AdamW& op, Range range) {
  if (op.master) {
    take_edits_into_master(op, range);
    update_weights(op, op.master.row<float>(), range);
    convert_tile(op.master.slice(range), op.weights.slice(range));
  } else if (op.weights.type == DType::bf16) {
    update_weights(op, op.weights.row<Bf16>(), range);
  } else {
    update_weights(op, op.weights.row<float>(), range);
  }
}

using Tile = std::array<float, int8_block_elements>;

void decode_block(const Int8Block& block, Tile& values) {
  const uint32_t scale = block.scale;
#pragma omp simd
  for (size_t i = 0; i < int8_block_elements; ++i) values[i] = int8::decode(block.codes[i], scale);
}

// The first moment is the signed one, and takes the upper half of the noise.
template <bool IsSigned>
void encode_block(const Tile& values, uint64_t key, int64_t first_element, Int8Block& block) {
  uint32_t largest = 0;
#pragma omp simd reduction(max : largest)
  for (size_t i = 0; i < int8_block_elements; ++i) largest = std::max(largest, int8::magnitude(values[i]));
  const uint32_t scale = int8::scale_for(largest, IsSigned);
  const auto first = static_cast<uint32_t>(first_element);
  block.scale = scale;
#pragma omp simd
  for (int32_t i = 0; i < int8_block_elements; ++i) {
    const uint32_t noise = random_bits(key, first + i).second;
    block.codes[i] =
        static_cast<uint8_t>(int8::encode(values[i], scale, IsSigned ? noise >> 16 : noise & 0xffffU));
  }
}

// Widens a bf16 gradient and int8 moments for the one loop above, a block at a time.
void update_block(const op::AdamW& op, Range range) {
  Tile gradient;
  Tile exp_avg;
  Tile exp_avg_sq;
  const auto as_tensor = [&](Tile& tile) { return Tensor::vector(tile.data(), DType::f32, range.size()); };
  op::AdamW part{
      as_tensor(gradient),     op.weights.slice(range),       op.master ? op.master.slice(range) : Tensor{},
      op.exp_avg.slice(range), op.exp_avg_sq.slice(range),    op.coefficients,
      op.random_key,           op.first_element + range.begin};
  convert_tile(op.gradient.slice(range), part.gradient);
  if (op.exp_avg.type != DType::int8) return update_range(part, {0, range.size()});

  Int8Block& means = *std::exchange(part.exp_avg, as_tensor(exp_avg)).row<Int8Block>();
  Int8Block& squares = *std::exchange(part.exp_avg_sq, as_tensor(exp_avg_sq)).row<Int8Block>();
  decode_block(means, exp_avg);
  decode_block(squares, exp_avg_sq);
  update_range(part, {0, range.size()});
  encode_block<true>(exp_avg, op.random_key, part.first_element, means);
  encode_block<false>(exp_avg_sq, op.random_key, part.first_element, squares);
}

void adamw_range(const op::AdamW& op, Range range) {
  if (op.gradient.type == DType::f32 && op.exp_avg.type != DType::int8) return update_range(op, range);
  for_each_chunk(range, int8_block_elements, [&](Range block) HWY_ATTR { update_block(op, block); });
}

// The Box-Muller transform.
void random_normal_range(const op::RandomNormal& op, Range range) {
  const Row out(op.out);
  for_each_vector(range, [&](Lanes at) HWY_ATTR {
    std::array<float, vector_size> radii{};
    std::array<float, vector_size> turns{};
    const auto first = static_cast<uint32_t>(op.first_element + at.first);
    for (uint32_t lane = 0; lane < radii.size(); ++lane) {
      const RandomBits bits = random_bits(op.random_key, first + lane);
      radii[lane] = to_unit_interval(bits.first);
      turns[lane] = to_unit_interval(bits.second);
    }
    const Vector radius = hn::Sqrt(hn::Abs(splat(2) * hn::Log(floats, hn::LoadU(floats, radii.data()))));
    const Vector angle = splat(2 * std::numbers::pi_v<float>) * hn::LoadU(floats, turns.data());
    out.store(splat(op.deviation) * radius * hn::Cos(floats, angle), at);
  });
}

}  // namespace
}  // namespace zrun::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace zrun::cpu {

HWY_EXPORT(adamw_range);
HWY_EXPORT(random_normal_range);

void execute(Workers& workers, const op::AdamW& op) {
  workers.for_ranges(op.gradient.columns, Workers::elements_per_task,
                     [&](Range range) { HWY_DYNAMIC_DISPATCH(adamw_range)(op, range); });
}

void execute(Workers& workers, const op::RandomNormal& op) {
  workers.for_ranges(op.out.columns, Workers::elements_per_task,
                     [&](Range range) { HWY_DYNAMIC_DISPATCH(random_normal_range)(op, range); });
}

}  // namespace zrun::cpu
#endif
