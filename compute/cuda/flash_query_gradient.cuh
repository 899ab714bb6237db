#pragma once

// The backward pass's kernel for d_q.

#include "compute/cuda/flash_backward.cuh"

namespace zrun::cuda::flash {

template <int Size>
constexpr int query_gradient_keys = Size <= largest_narrow_size ? 64 : 32;

template <int Size>
constexpr int query_gradient_shared_bytes = 2 * Tile<backward_rows + query_gradient_keys<Size>, Size>::bytes;

// A block keeps a tile of queries and walks over its keys, downwards from the diagonal.
template <int Size>
__global__ void __launch_bounds__(block_threads)
    differentiate_queries(Problem problem, Schedule schedule, Gradients gradients) {
  constexpr int keys = query_gradient_keys<Size>;
  const int first_query = schedule.first_token();
  if (first_query >= problem.q.tokens) return;
  const int head = schedule.head();
  const Head kv_head = problem.head(head / problem.group);
  const Tile<backward_rows, Size> q{dynamic_shared<Bf16>()};
  const Tile<backward_rows, Size> d_out{q.end()};
  const Tile<keys, Size> k{d_out.end()};
  const Tile<keys, Size> v{k.end()};

  int first_key = problem.clamped(first_query + backward_rows - 1) / keys * keys;
  q.start_load(problem.q, first_query, problem.head(head));
  d_out.start_load(gradients.d_out, first_query, problem.head(head));
  v.start_load(problem.v, first_key, kv_head);
  commit_copies();
  const Mask mask(q);
  mask.set_for_queries(problem, first_query);
  const int first_of_warp = first_query + (warp_index() * strip_rows);
  Sums<1, Size> d_q;
  const std::array statistics{load_statistics(problem, gradients, head, first_of_warp + d_q.warp_row(0)),
                              load_statistics(problem, gradients, head, first_of_warp + d_q.warp_row(1))};
  await_copies<0>();
  __syncthreads();
  const LeftRows<Size> own_q(q.of_warp());
  const LeftRows<Size> own_d_out(d_out.of_warp());

  // Keys arrive while the values are in use, and the next values while the keys are.
  for (bool more = true; more; first_key -= keys) {
    k.start_load(problem.k, first_key, kv_head);
    commit_copies();
    auto d_scores = dot_rows<1>(own_d_out, v);

    await_copies<0>();
    __syncthreads();
    more = mask.reaches_below(first_key);
    if (more) v.start_load(problem.v, first_key - keys, kv_head);
    commit_copies();
    auto scores = dot_rows<1>(own_q, k);
    mask.apply(scores, first_key);
    differentiate_softmax(scores, d_scores, problem.exponent_scale,
                          [&](int row, int /*column*/) { return statistics[row]; });
    add_weighted_rows(d_q, d_scores, k);
    await_copies<0>();
    __syncthreads();
  }
  d_q.scale(problem.scale);
  q.of_warp().store(d_q, gradients.d_q, first_of_warp, problem.head(head));
}

}  // namespace zrun::cuda::flash
