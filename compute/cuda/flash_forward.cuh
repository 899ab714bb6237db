#pragma once

// The forward pass of FlashAttention-2 (Dao, 2023). A block keeps a tile of queries and walks over its keys.

#include "compute/cuda/flash_problem.cuh"

namespace zrun::cuda::flash {

// Two strips a warp use each fragment of keys and values twice.
template <int Size>
constexpr int forward_strips = Size <= largest_narrow_size ? 2 : 1;
template <int Size>
constexpr int forward_queries = block_warps * strip_rows * forward_strips<Size>;
constexpr int forward_keys = 64;

template <int Size>
constexpr int forward_shared_bytes = Tile<forward_queries<Size> + (2 * forward_keys), Size>::bytes;

// Four neighbouring lanes share a row.
__device__ inline float largest_of_row(float value) {
  value = std::fmax(value, __shfl_xor_sync(all_lanes, value, 1));
  return std::fmax(value, __shfl_xor_sync(all_lanes, value, 2));
}

__device__ inline float sum_of_row(float value) {
  value += __shfl_xor_sync(all_lanes, value, 1);
  return value + __shfl_xor_sync(all_lanes, value, 2);
}

// The softmax of one row, a tile at a time, in powers of two.
struct RunningSoftmax {
  // Turns the row's scores into weights. Returns the factor that brings earlier weights to their scale.
  template <class Scores>
  __device__ float weigh(Scores& scores, int row, float exponent_scale) {
    float top = scores.at(row, 0);
#pragma unroll
    for (int column = 1; column < Scores::lane_columns; ++column) {
      top = std::fmax(top, scores.at(row, column));
    }
    top = std::fmax(largest, largest_of_row(top) * exponent_scale);
    const float correction = fast_exp2(largest - top);
    largest = top;
    lane_sum *= correction;
#pragma unroll
    for (int column = 0; column < Scores::lane_columns; ++column) {
      float& score = scores.at(row, column);
      score = fast_exp2(std::fma(score, exponent_scale, -largest));
      lane_sum += score;
    }
    return correction;
  }

  // Finite, or a row that has seen no key yet would subtract infinity from infinity.
  float largest = std::numeric_limits<float>::lowest();
  float lane_sum = 0;
};

template <int Size>
__global__ void __launch_bounds__(block_threads) attend(Problem problem, Schedule schedule, Heads out) {
  constexpr int strips = forward_strips<Size>;
  const int first_query = schedule.first_token();
  if (first_query >= out.tokens) return;
  const int head = schedule.head();
  const Head kv_head = problem.head(head / problem.group);
  const Tile<forward_queries<Size>, Size> q{dynamic_shared<Bf16>()};
  const Tile<forward_keys, Size> k{q.end()};
  const Tile<forward_keys, Size> v{k.end()};

  // Downwards from the diagonal, which is known before the samples have been searched.
  int first_key = problem.clamped(first_query + forward_queries<Size> - 1) / forward_keys * forward_keys;
  q.start_load(problem.q, first_query, problem.head(head));
  k.start_load(problem.k, first_key, kv_head);
  commit_copies();
  const Mask mask(q);
  mask.set_for_queries(problem, first_query);

  Sums<strips, Size> weighted;
  std::array<RunningSoftmax, size_t{2} * strips> softmax;
  // Values arrive while the keys are in use, and the next keys while the values are.
  for (bool more = true; more; first_key -= forward_keys) {
    await_copies<0>();
    __syncthreads();
    v.start_load(problem.v, first_key, kv_head);
    commit_copies();
    auto scores = dot_rows<strips>(q.of_warp(), k);
    mask.apply(scores, first_key);
#pragma unroll
    for (int row = 0; row < weighted.lane_rows; ++row) {
      weighted.scale_row(row, softmax[row].weigh(scores, row, problem.exponent_scale));
    }
    // Rounding now frees the registers that the next load's addresses need.
    const Held<strips, forward_keys> weights(scores);

    await_copies<0>();
    __syncthreads();
    more = mask.reaches_below(first_key);
    if (more) k.start_load(problem.k, first_key - forward_keys, kv_head);
    commit_copies();
    add_weighted_rows(weighted, weights, v);
  }

  const int first_of_warp = first_query + (warp_index() * mask.warp_rows);
#pragma unroll
  for (int row = 0; row < weighted.lane_rows; ++row) {
    const float sum = sum_of_row(softmax[row].lane_sum);
    weighted.scale_row(row, 1 / sum);
    const int query = first_of_warp + weighted.warp_row(row);
    if (query < out.tokens && lane_index() % 4 == 0) {
      problem.logsumexp.at(head, query) =
          (softmax[row].largest + std::log2(sum)) * std::numbers::ln2_v<float>;
    }
  }
  q.of_warp().store(weighted, out, first_of_warp, problem.head(head));
}

}  // namespace zrun::cuda::flash
