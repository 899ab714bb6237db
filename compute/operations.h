#pragma once

#include <variant>

#include "compute/element_math.h"
#include "core/tensor.h"

namespace zrun {

enum class Transpose { neither, a, b };

// The rows of a KV cache that hold one sequence so far. Sequences may share a prompt's.
struct CacheRows {
  int32_t prompt_begin = 0;
  int32_t prompt_end = 0;
  int32_t response_begin = 0;
  int32_t response_end = 0;

  // The rows that the newest token attends to. `window` is as in op::Attention.
  constexpr Range response_seen(int64_t window) const {
    return {window > 0 ? std::max<int64_t>(response_begin, response_end - window) : response_begin,
            response_end};
  }
  constexpr Range prompt_seen(int64_t window) const {
    const int64_t left = window - response_seen(window).size();
    return {window > 0 ? std::max<int64_t>(prompt_begin, prompt_end - left) : prompt_begin, prompt_end};
  }
};

inline float default_attention_scale(int64_t head_size) {
  return 1 / std::sqrt(static_cast<float>(head_size));
}

}  // namespace zrun

// Everything that a device can compute. Sums run in fp32 whatever the tensors' types, and in an order that
// depends on shapes alone. Comments give shapes; "optional" tensors may be left absent.
namespace zrun::op {

struct Zero {
  Tensor out;
};

// Between contiguous tensors of one type and size, either of which may be pinned host memory.
struct Copy {
  Tensor in;
  Tensor out;
};

// Rounds to nearest if `out` is narrower.
struct Convert {
  Tensor in;
  Tensor out;
};

// Both are contiguous, and `in` has a type of core/quantized_weights.h.
struct Dequantize {
  Tensor in;
  Tensor out;
};

// Adds uniform noise from (-bound, bound) to each element.
struct AddNoise {
  Tensor out;
  float bound = 0;
  uint64_t random_key = 0;

  constexpr uint64_t key_of(int64_t row) const { return FoldNoise{random_key}.key_of(row); }
  constexpr float at(uint64_t row_key, int64_t column) const {
    return (static_cast<float>((2 * FoldNoise{}.at(row_key, column)) + 1) - 0x1p16F) * 0x1p-16F * bound;
  }
};

// out = in * factor + addend, where an element of `in` that the mask drops counts as zero. The product is
// rounded to fp32 before the sum.
struct Scale {
  Tensor in;
  Tensor out;  // May be `in`, or of another type.
  float factor = 1;
  Tensor addend;  // Optional; may be `out`.
  DropoutMask mask;
};

// out = alpha * op(a) op(b) + bias + addend. On a GPU, an fp32 addend is added to the finished product, so
// the result has the bits of a matmul without it that is followed by an addition.
struct Matmul {
  Tensor a;
  Tensor b;
  Tensor out;
  Transpose transpose = Transpose::neither;
  Tensor addend;  // Optional; may be `out`.
  float alpha = 1;
  Tensor bias;  // Optional [columns]
};

// On a GPU, `accumulate` adds the old value to the finished sum. So do the flags of the other column sums, in
// RmsNormBackward and Rope.
struct SumColumns {
  Tensor in;   // [rows, columns]
  Tensor out;  // [columns] f32
  bool accumulate = false;
};

// out[i] = table[indices[i]]
struct GatherRows {
  Tensor table;
  Tensor indices;  // [rows] i32
  Tensor out;
};

// table[indices[i]] += in[i], in order of i
struct ScatterAddRows {
  Tensor in;
  Tensor indices;  // [rows] i32
  Tensor table;
  int64_t skipped_index = -1;
};

// out = x / sqrt(mean(x^2) + epsilon) * weight + addend
struct RmsNorm {
  Tensor x;            // [rows, columns]
  Tensor weight;       // [columns]
  Tensor out;          // [rows, columns]
  Tensor inverse_rms;  // [rows] f32, kept for the backward pass
  float epsilon = 0;
  Tensor addend;  // Optional.
};

struct RmsNormBackward {
  Tensor x;
  Tensor weight;
  Tensor inverse_rms;
  Tensor d_out;
  Tensor d_x;       // May be `d_out`.
  Tensor d_weight;  // Optional f32
  bool accumulate_d_x = false;
  bool accumulate_d_weight = false;
};

// Rotates the first `channels` elements of each head, pairing element i with i + channels / 2. The inverse
// rotation is the backward pass.
struct Rope {
  Tensor x;          // [tokens, heads * head_size], updated in place
  Tensor positions;  // [tokens] i32
  Tensor table;      // [longest sample, channels] f32: cosines, then sines
  int64_t head_size = 0;
  bool inverse = false;
  // Optional: a SumColumns of the rotated x, as for the gradient of a bias. A GPU then reads x only once.
  Tensor column_sums;
  bool accumulate_sums = false;
};

// Causal attention that stays inside each sample.
struct Attention {
  Tensor q;              // [tokens, heads * head_size]
  Tensor k;              // [tokens, kv_heads * head_size]
  Tensor v;              // as k
  Tensor out;            // as q
  Tensor logsumexp;      // [heads, tokens] f32: each query's log-sum-exp, kept for the backward pass
  Tensor sample_starts;  // [samples + 1] i32
  int64_t head_size = 0;
  float scale = 0;     // Multiplies q . k before the softmax. It must be positive.
  int64_t window = 0;  // Tokens that a query sees, itself included; 0 for all.
};

struct AttentionBackward {
  Attention forward;
  Tensor d_out;
  Tensor d_q;
  Tensor d_k;
  Tensor d_v;
  Tensor d_q_sums;  // Workspace, as q but f32; may be `d_q`. A GPU does not use it.
  Tensor row_dots;  // Workspace, as logsumexp.
};

// Attention of each sequence's newest token, whose k and v are first stored in the response's last row.
struct CachedAttention {
  Tensor q;           // [sequences, heads * head_size]
  Tensor k;           // [sequences, kv_heads * head_size]
  Tensor v;           // as k
  Tensor out;         // as q
  Tensor keys;        // [cached tokens, kv_heads * head_size]
  Tensor values;      // as keys
  Tensor cache_rows;  // i32: a CacheRows for each sequence
  int64_t head_size = 0;
  float scale = 0;
  int64_t window = 0;
};

// out = silu(gate) * up
struct SwiGlu {
  Tensor gate;
  Tensor up;
  Tensor out;
};

// In place: gate and up become their gradients, and d_out becomes the forward result, which need not be kept.
struct SwiGluBackward {
  Tensor gate;
  Tensor up;
  Tensor d_out;
};

struct CrossEntropy {
  Tensor logits;    // [rows, vocabulary], overwritten
  Tensor targets;   // [rows] i32
  Tensor losses;    // [rows] f32
  Tensor d_logits;  // Optional; may be `logits`. The gradient of scale * sum(losses).
  float scale = 1;
  Tensor weights;  // Optional [rows] f32; the gradient is then that of scale * sum(weights * losses).
};

// A token's weight is exp(logit * sharpness). top_k is applied first, and then top_p. Both also keep any
// token that ties with the last one kept.
struct TokenFilter {
  float sharpness = 1;  // One over the temperature.
  int64_t top_k = 0;    // 0 keeps all tokens.
  float top_p = 1;      // A share of the weight that top_k has left.
};

// Inverse-CDF sampling over the kept tokens, at the quantile draw / 2^31.
struct DrawTokens {
  Tensor logits;  // [rows, vocabulary] f32, overwritten
  Tensor draws;   // [rows] i32, not negative
  Tensor tokens;  // [rows] i32; -1 where the logits give no distribution, as with a NaN.
  TokenFilter filter;
};

// Adds the rows of `pieces` to `sum` strictly one after another. A bf16 sum is rounded stochastically each
// time.
struct Fold {
  Tensor pieces;  // [count, columns], f32 if the sum is not
  Tensor sum;     // [columns]
  bool accumulate = false;
  // Optional: stands in for row `own_row`, which saves a rank copying its own piece.
  Tensor own_piece;
  int64_t own_row = 0;
  FoldNoise noise;
};

struct SumRowSquares {
  Tensor in;   // [rows, columns]
  Tensor out;  // [rows] f32
};

// Adds in double precision.
struct Sum {
  Tensor in;   // [count] f32
  Tensor out;  // [1] f32
};

// A bf16 weight without a master, and a bf16 or int8 moment, are rounded stochastically. The codes past the
// end of an int8 vector must be zero.
struct AdamW {
  Tensor gradient;
  Tensor weights;
  Tensor master;  // Optional f32; `weights` is then its nearest bf16.
  Tensor exp_avg;
  Tensor exp_avg_sq;
  AdamWCoefficients coefficients{};
  uint64_t random_key = 0;
  int64_t first_element = 0;  // Where these vectors start in their whole tensor.
};

struct RandomNormal {
  Tensor out;  // A vector.
  float deviation = 1;
  uint64_t random_key = 0;
  int64_t first_element = 0;
};

}  // namespace zrun::op

namespace zrun {

using Operation = std::variant<op::Zero, op::Copy, op::Convert, op::Matmul, op::SumColumns, op::GatherRows,
                               op::ScatterAddRows, op::RmsNorm, op::RmsNormBackward, op::Rope, op::Attention,
                               op::AttentionBackward, op::SwiGlu, op::SwiGluBackward, op::CrossEntropy,
                               op::Fold, op::SumRowSquares, op::Sum, op::AdamW, op::RandomNormal, op::Scale,
                               op::CachedAttention, op::DrawTokens, op::Dequantize, op::AddNoise>;

}  // namespace zrun
