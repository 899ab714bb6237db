#pragma once

#include <compare>

#include "compute/check/bench.h"

// Checks of the fast kernels at the sizes of real models, where a library picks other kernels than at small
// sizes. The inputs are drawn on the device, and `reference` reads the memory of `tested`: both must be on
// one GPU. Each check returns a description of the mismatch, or an empty string.
namespace zrun::check {

// A linear layer's three matmuls.
struct LinearShape {
  int64_t tokens = 0;
  int64_t in_features = 0;
  int64_t out_features = 0;
  DType type = DType::bf16;
  DType out_type = DType::bf16;
  bool trained = true;  // If not, it has no weight gradient.
  bool has_bias = false;
  bool adds = false;  // The output and the input's gradient are added to what is there.
  float alpha = 1;    // Scales those two.
  // If not 0, the input or the output is the last columns of a buffer with rows this long.
  int64_t in_stride = 0;
  int64_t out_stride = 0;
  bool is_in_layer = true;  // Only a layer's gradient may be accumulated in place.

  auto operator<=>(const LinearShape&) const = default;
};

struct AttentionShape {
  int64_t samples = 0;
  int64_t sample_tokens = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
};

// Both passes over random inputs, as the checks and the rates run them.
op::AttentionBackward random_attention(Bench& bench, DType type, const AttentionShape& shape);

std::string linear_mismatch(const LinearShape& shape, Bench& tested, Bench& reference);
// Whether the weight gradient, added to an earlier one by the matmul, has the bits of a separate addition.
bool accumulates_exactly(const LinearShape& shape, Bench& tested);
std::string attention_mismatch(const AttentionShape& shape, Bench& tested, Bench& reference);

}  // namespace zrun::check
