#pragma once

#include <cmath>

#include "core/numbers.h"
#include "core/random.h"

#ifdef __CUDACC__
#define ZRUN_ON_ANY_DEVICE __host__ __device__
#else
#define ZRUN_ON_ANY_DEVICE
#endif

// Arithmetic on single elements, written once for every back end. It has no branches, so loops over it
// vectorise.
namespace zrun {

// Rounds away from zero with a probability equal to the share of a step that is cut off, so the expected
// result is `value` itself and updates far below one step still add up. `noise` has 16 random bits.
constexpr Bf16 round_stochastically(float value, uint32_t noise) {
  return {static_cast<uint16_t>((std::bit_cast<uint32_t>(value) + noise) >> 16)};
}

// The noise of a sum depends on which piece and which element it is, not on how they were grouped.
struct FoldNoise {
  uint64_t key = 0;
  int64_t first_piece = 0;
  int64_t first_element = 0;

  constexpr uint64_t key_of(int64_t row) const {
    return mix64(extend_key(key, static_cast<uint64_t>(first_piece + row)));
  }
  constexpr uint32_t at(uint64_t row_key, int64_t column) const {
    return random_bits(row_key, static_cast<uint32_t>(first_element + column)).first >> 16;
  }
};

// Which elements dropout keeps depends on the key, the row and the column alone.
struct DropoutMask {
  static constexpr uint32_t levels = 1U << 16;

  uint64_t key = 0;
  uint32_t dropped_levels = 0;
  int64_t first_row = 0;  // Where the masked rows start in their micro-batch.

  constexpr uint64_t key_of(int64_t row) const { return FoldNoise{key, first_row}.key_of(row); }
  constexpr bool keeps(uint64_t row_key, int64_t column) const {
    return FoldNoise{}.at(row_key, column) >= dropped_levels;
  }
};

struct AdamWCoefficients {
  float gradient_scale;  // From clipping.
  float beta1;
  float one_minus_beta1;
  float beta2;
  float one_minus_beta2;
  float epsilon;
  float decay;                     // 1 - learning rate * weight decay
  float step_size;                 // learning rate / (1 - beta1^t)
  float inverse_sqrt_correction2;  // 1 / sqrt(1 - beta2^t)
};

struct AdamWElement {
  float weight;
  float exp_avg;
  float exp_avg_sq;
};

ZRUN_ON_ANY_DEVICE inline AdamWElement adamw_update(AdamWElement old, float raw_gradient,
                                                    const AdamWCoefficients& c) {
  const float gradient = raw_gradient * c.gradient_scale;
  const float exp_avg = (c.beta1 * old.exp_avg) + (c.one_minus_beta1 * gradient);
  const float exp_avg_sq = (c.beta2 * old.exp_avg_sq) + (c.one_minus_beta2 * gradient * gradient);
  const float denominator = (std::sqrt(exp_avg_sq) * c.inverse_sqrt_correction2) + c.epsilon;
  return {(old.weight * c.decay) - (c.step_size * exp_avg / denominator), exp_avg, exp_avg_sq};
}

// A program that embeds zrun may edit the bf16 weights in place. An edited weight replaces its master copy.
constexpr float master_unless_edited(float master, float weight) {
  return widen(round_to_bf16(master)) == weight ? master : weight;
}

// Uniform in (0, 1], so that its logarithm is finite.
constexpr float to_unit_interval(uint32_t bits) {
  return static_cast<float>(static_cast<int32_t>(bits >> 8) + 1) * 0x1p-24F;
}

}  // namespace zrun
