// Sums along each row, and token sampling, which is a search over such sums.

#include <limits>

#include "compute/cuda/kernels.h"
#include "compute/cuda/rows.cuh"
#include "compute/token_draw.h"

namespace zrun::cuda {
namespace {

template <class View>
__global__ void row_squares_kernel(int64_t width, View in, float* out) {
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

__global__ void draw_tokens_kernel(int64_t vocabulary, Matrix logits, op::TokenFilter filter,
                                   const int32_t* draws, int32_t* tokens) {
  const int64_t row = blockIdx.x;
  float largest = std::numeric_limits<float>::lowest();
  for_own_packs(row, vocabulary, [&](Place at) {
    const Pack values = logits.load(at);
#pragma unroll
    for (int i = 0; i < pack_elements; ++i) largest = std::fmax(largest, i < at.count ? values[i] : largest);
  });
  largest = largest_in_block(largest);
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
  const auto launch_with = [&](auto kernel) {
    launch_on_rows<row_batch>(kernel, queue, op.in, op.in, op.out.row<float>());
  };
  if (Floats::fits(op.in)) return launch_with(row_squares_kernel<Floats>);
  if (Bf16s::fits(op.in)) return launch_with(row_squares_kernel<Bf16s>);
  launch_with(row_squares_kernel<Matrix>);
}

void execute(const Queue& queue, const op::Sum& op) {
  const Tensor values = op.in.shaped(1, op.in.elements());
  launch_on_rows(sum_kernel, queue, values, values, op.out.row<float>());
}

void execute(const Queue& queue, const op::DrawTokens& op) {
  launch_on_rows(draw_tokens_kernel, queue, op.logits, op.logits, op.filter, op.draws.row<int32_t>(),
                 op.tokens.row<int32_t>());
}

}  // namespace zrun::cuda
