// Operations that sum along each row, and then use the sum on that row.

#include <limits>

#include "compute/cuda/kernels.h"
#include "compute/cuda/rows.cuh"
#include "compute/token_draw.h"

namespace zrun::cuda {
namespace {

__device__ float sum_of_squares(const Matrix& x, int64_t row, int64_t width) {
  float sum = 0;
  for_own_packs(row, width, [&](Place at) {
    const Pack values = x.load(at);
    sum = add_products(values, values, sum);
  });
  return sum_over_block(sum);
}

__global__ void row_squares_kernel(int64_t width, Matrix in, float* out) {
  const float sum = sum_of_squares(in, blockIdx.x, width);
  if (threadIdx.x == 0) out[blockIdx.x] = sum;
}

__global__ void sum_kernel(int64_t width, Matrix in, float* out) {
  double sum = 0;
  for_own_packs(0, width, [&](Place at) {
    for (const float value : in.load(at)) sum += value;
  });
  sum = sum_over_block(sum);
  if (threadIdx.x == 0) *out = static_cast<float>(sum);
}

__global__ void rms_norm_kernel(int64_t width, Matrix x, Matrix weight, Matrix addend, float epsilon,
                                Matrix out, float* inverse_rms) {
  const int64_t row = blockIdx.x;
  const float scale = 1 / std::sqrt((sum_of_squares(x, row, width) / static_cast<float>(width)) + epsilon);
  if (threadIdx.x == 0) inverse_rms[row] = scale;
  for_own_packs(row, width, [&](Place at) {
    out.store(at, (x.load(at) * scale * weight.load(at.in_row(0))) +
                      addend.load_or_zero(static_cast<bool>(addend), at));
  });
}

// With g = d_out * weight and r = 1 / rms: d_x = r g - r^3 x mean(g x).
__global__ void rms_norm_backward_kernel(int64_t width, Matrix x, Matrix weight, const float* inverse_rms,
                                         Matrix d_out, Matrix d_x, bool accumulate) {
  const int64_t row = blockIdx.x;
  const auto weighted = [&](Place at) { return d_out.load(at) * weight.load(at.in_row(0)); };
  float sum = 0;
  for_own_packs(row, width, [&](Place at) { sum = add_products(weighted(at), x.load(at), sum); });
  const float r = inverse_rms[row];
  const float projection = sum_over_block(sum) / static_cast<float>(width) * r * r;
  for_own_packs(row, width, [&](Place at) {
    d_x.store(at, ((weighted(at) + (x.load(at) * -projection)) * r) + d_x.load_or_zero(accumulate, at));
  });
}

// One pass finds the largest logit and the sum of exponentials together; a second writes the gradient.
__global__ void cross_entropy_kernel(int64_t vocabulary, Matrix logits, const int32_t* targets, float scale,
                                     const float* weights, float* losses, Matrix d_logits) {
  const int64_t row = blockIdx.x;
  float own_largest = std::numeric_limits<float>::lowest();
  float own_sum = 0;
  for_own_packs(row, vocabulary, [&](Place at) {
    const Pack values = logits.load(at);
    const float before = own_largest;
#pragma unroll
    for (int i = 0; i < pack_elements; ++i) {
      own_largest = std::fmax(own_largest, i < at.count ? values[i] : before);
    }
    own_sum *= std::exp(before - own_largest);
#pragma unroll
    for (int i = 0; i < pack_elements; ++i) own_sum += i < at.count ? std::exp(values[i] - own_largest) : 0;
  });
  const float largest =
      reduce_block(own_largest, [](float left, float right) { return std::fmax(left, right); });
  const float sum = sum_over_block(own_sum * std::exp(own_largest - largest));

  // Only the thread that will overwrite the target's logit can still read it safely.
  const int64_t target = targets[row];
  if (target / pack_elements % blockDim.x == threadIdx.x) {
    losses[row] = std::log(sum) + (largest - logits.get(row, target));
  }
  if (!d_logits) return;
  const float factor = (weights != nullptr ? scale * weights[row] : scale) / sum;
  for_own_packs(row, vocabulary, [&](Place at) {
    const Pack values = logits.load(at);
    d_logits.store(at, make_pack([&](int i) {
                     return (std::exp(values[i] - largest) - (at.column + i == target ? sum : 0)) * factor;
                   }));
  });
}

__global__ void draw_tokens_kernel(int64_t vocabulary, Matrix logits, op::TokenFilter filter,
                                   const int32_t* draws, int32_t* tokens) {
  const int64_t row = blockIdx.x;
  float largest = std::numeric_limits<float>::lowest();
  for_own_packs(row, vocabulary, [&](Place at) {
    const Pack values = logits.load(at);
#pragma unroll
    for (int i = 0; i < pack_elements; ++i) largest = std::fmax(largest, i < at.count ? values[i] : largest);
  });
  largest = reduce_block(largest, [](float left, float right) { return std::fmax(left, right); });
  for_own_packs(row, vocabulary, [&](Place at) {
    const Pack values = logits.load(at);
    logits.store(at, make_pack([&](int i) { return std::exp((values[i] - largest) * filter.sharpness); }));
  });

  const int32_t token = draw_token(vocabulary, filter, draws[row], [&](TokenSum wanted) {
    double sum = 0;
    for_own_packs(row, wanted.end, [&](Place at) {
      const Pack weights = logits.load(at);
#pragma unroll
      for (int i = 0; i < pack_elements; ++i) {
        const float term = wanted.counts ? 1 : weights[i];
        sum += i >= at.count || weights[i] < wanted.least ? 0 : term;
      }
    });
    __syncthreads();  // Every thread must have read the previous sum's partial results.
    return sum_over_block(sum);
  });
  if (threadIdx.x == 0) tokens[row] = token;
}

}  // namespace

void execute(const Queue& queue, const op::SumRowSquares& op) {
  launch_on_rows(row_squares_kernel, queue, op.in, op.in, op.out.row<float>());
}

void execute(const Queue& queue, const op::Sum& op) {
  const Tensor values = op.in.shaped(1, op.in.elements());
  launch_on_rows(sum_kernel, queue, values, values, op.out.row<float>());
}

void execute(const Queue& queue, const op::RmsNorm& op) {
  launch_on_rows(rms_norm_kernel, queue, op.x, op.x, op.weight, op.addend, op.epsilon, op.out,
                 op.inverse_rms.row<float>());
}

void execute(const Queue& queue, const op::RmsNormBackward& op) {
  // d_weight comes first, because d_x may overwrite d_out.
  if (op.d_weight) sum_columns(queue, {op.d_out, op.x, op.inverse_rms}, op.d_weight, op.accumulate_d_weight);
  launch_on_rows(rms_norm_backward_kernel, queue, op.x, op.x, op.weight, op.inverse_rms.row<float>(),
                 op.d_out, op.d_x, op.accumulate_d_x);
}

void execute(const Queue& queue, const op::CrossEntropy& op) {
  launch_on_rows(cross_entropy_kernel, queue, op.logits, op.logits, op.targets.row<int32_t>(), op.scale,
                 op.weights.row<float>(), op.losses.row<float>(), op.d_logits);
}

void execute(const Queue& queue, const op::DrawTokens& op) {
  launch_on_rows(draw_tokens_kernel, queue, op.logits, op.logits, op.filter, op.draws.row<int32_t>(),
                 op.tokens.row<int32_t>());
}

}  // namespace zrun::cuda
