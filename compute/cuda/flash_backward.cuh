#pragma once

// What the backward pass's kernels have in common. One computes d_q and another d_k and d_v, and each
// computes the probabilities again. That takes seven matmuls where five would do, but every gradient is then
// summed in one order, without atomics.

#include "compute/cuda/flash_problem.cuh"

namespace zrun::cuda::flash {

// The tokens whose gradients a block computes.
constexpr int backward_rows = block_warps * strip_rows;

struct Gradients {
  explicit Gradients(const op::AttentionBackward& op)
      : d_out(op.d_out), d_q(op.d_q), d_k(op.d_k), d_v(op.d_v), row_dots(op.row_dots) {}

  Heads d_out;
  Heads d_q;
  Heads d_k;
  Heads d_v;
  QueryValues row_dots;
};

struct alignas(8) QueryStatistics {
  float logsumexp;
  float row_dot;
};

__device__ inline QueryStatistics load_statistics(const Problem& problem, const Gradients& gradients,
                                                  int head, int query) {
  query = problem.clamped(query);
  return {problem.logsumexp.at(head, query), gradients.row_dots.at(head, query)};
}

// Turns scores into probabilities.
template <int Columns, class StatisticsAt>
__device__ void repeat_softmax(Sums<1, Columns>& scores, float exponent_scale,
                               const StatisticsAt& statistics_at) {
#pragma unroll
  for (int column = 0; column < scores.lane_columns; ++column) {
#pragma unroll
    for (int row = 0; row < scores.lane_rows; ++row) {
      float& score = scores.at(row, column);
      score = fast_exp2(std::fma(score, exponent_scale, statistics_at(row, column).logsumexp * -log2_e));
    }
  }
}

// Turns scores into probabilities, and the probabilities' gradients into those of the scaled scores.
template <int Columns, class StatisticsAt>
__device__ void differentiate_softmax(Sums<1, Columns>& scores, Sums<1, Columns>& gradients,
                                      float exponent_scale, const StatisticsAt& statistics_at) {
  repeat_softmax(scores, exponent_scale, statistics_at);
#pragma unroll
  for (int column = 0; column < scores.lane_columns; ++column) {
#pragma unroll
    for (int row = 0; row < scores.lane_rows; ++row) {
      float& gradient = gradients.at(row, column);
      gradient = scores.at(row, column) * (gradient - statistics_at(row, column).row_dot);
    }
  }
}

}  // namespace zrun::cuda::flash
