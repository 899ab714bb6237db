#pragma once

// The backward pass, as two kernels that each compute the probabilities again. That takes seven matmuls
// where five would do, but every gradient is then summed by one warp in one order, without atomics.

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

// Turns scores into probabilities, and the probabilities' gradients into those of the scaled scores.
template <int Columns, class StatisticsAt>
__device__ void differentiate_softmax(Sums<1, Columns>& scores, Sums<1, Columns>& gradients,
                                      float exponent_scale, const StatisticsAt& statistics_at) {
#pragma unroll
  for (int column = 0; column < scores.lane_columns; ++column) {
#pragma unroll
    for (int row = 0; row < scores.lane_rows; ++row) {
      const QueryStatistics query = statistics_at(row, column);
      float& score = scores.at(row, column);
      score = fast_exp2(std::fma(score, exponent_scale, query.logsumexp * -log2_e));
      gradients.at(row, column) = score * (gradients.at(row, column) - query.row_dot);
    }
  }
}

// One half of a double buffer: it is filled while the other half is in use.
template <int Size>
struct KeyStage {
  using Rows = Tile<backward_rows, Size>;
  static constexpr int bytes = 2 * Rows::bytes;

  __device__ explicit KeyStage(int turn)
      : k{dynamic_shared<Bf16>() + ((turn & 1) * 2 * Rows::elements)}, v{k.end()} {}

  __device__ void start_load(const Problem& problem, int first_key, int kv_head) const {
    k.start_load(problem.k, first_key, kv_head);
    v.start_load(problem.v, first_key, kv_head);
    commit_copies();
  }

  Rows k;
  Rows v;
};

template <int Size>
constexpr int query_gradient_shared_bytes = 2 * KeyStage<Size>::bytes;

// A block keeps a tile of queries and walks over its keys, downwards from the diagonal.
template <int Size>
__global__ void __launch_bounds__(block_threads)
    differentiate_queries(Problem problem, Schedule schedule, Gradients gradients) {
  const int first_query = schedule.first_token();
  if (first_query >= problem.q.tokens) return;
  const int head = schedule.head();
  const int kv_head = head / problem.group;

  // q and d_out stay in registers, since shared memory's bandwidth limits this kernel. They pass through
  // the idle stage on their way in, as d_q does on its way out.
  const KeyStage<Size> idle(1);
  idle.k.start_load(problem.q, first_query, head);
  idle.v.start_load(gradients.d_out, first_query, head);
  KeyStage<Size>(0).start_load(problem, first_query, kv_head);
  __shared__ Mask<1> mask;
  mask.set_for_queries(problem, first_query);
  const int first_of_warp = first_query + (warp_index() * strip_rows);
  Sums<1, Size> d_q;
  const std::array statistics{load_statistics(problem, gradients, head, first_of_warp + d_q.warp_row(0)),
                              load_statistics(problem, gradients, head, first_of_warp + d_q.warp_row(1))};
  await_copies<0>();
  __syncthreads();
  const Held<1, Size> q(idle.k.of_warp());
  const Held<1, Size> d_out(idle.v.of_warp());

  int turn = 0;
  for (int first_key = first_query; mask.reaches_below(first_key + backward_rows);
       first_key -= backward_rows) {
    await_copies<0>();
    __syncthreads();
    const KeyStage<Size> stage(turn++);
    if (mask.reaches_below(first_key)) {
      KeyStage<Size>(turn).start_load(problem, first_key - backward_rows, kv_head);
    }
    auto scores = dot_rows<1>(q, stage.k);
    mask.apply(scores, first_key);
    auto d_scores = dot_rows<1>(d_out, stage.v);
    differentiate_softmax(scores, d_scores, problem.exponent_scale,
                          [&](int row, int /*column*/) { return statistics[row]; });
    add_weighted_rows(d_q, d_scores, stage.k);
  }
  d_q.scale(problem.scale);
  KeyStage<Size>(turn).k.of_warp().store(d_q, gradients.d_q, first_of_warp, head);
}

// As KeyStage. Both stages lie behind the block's keys and values.
template <int Size>
struct QueryStage {
  // As many as the registers can hold the scores of, beside d_k and d_v.
  static constexpr int queries = Size <= 64 ? 64 : 32;
  using Rows = Tile<queries, Size>;
  static constexpr int bytes = (2 * Rows::bytes) + (queries * static_cast<int>(sizeof(QueryStatistics)));

  __device__ explicit QueryStage(int turn)
      : q{reinterpret_cast<Bf16*>(dynamic_shared<char>() + KeyStage<Size>::bytes + ((turn & 1) * bytes))},
        d_out{q.end()},
        statistics(reinterpret_cast<QueryStatistics*>(d_out.end())) {}

  // The statistics lack the alignment for start_copy(), so they wait in registers until finish_load().
  __device__ QueryStatistics start_load(const Problem& problem, const Gradients& gradients, int first_query,
                                        int head) const {
    q.start_load(problem.q, first_query, head);
    d_out.start_load(gradients.d_out, first_query, head);
    commit_copies();
    if (thread_index() >= queries) return {};
    return load_statistics(problem, gradients, head, first_query + thread_index());
  }

  __device__ void finish_load(QueryStatistics loaded) const {
    if (thread_index() < queries) statistics[thread_index()] = loaded;
    await_copies<0>();
    __syncthreads();
  }

  Rows q;
  Rows d_out;
  QueryStatistics* statistics;
};

template <int Size>
constexpr int key_gradient_shared_bytes = KeyStage<Size>::bytes + (2 * QueryStage<Size>::bytes);

// A block keeps a tile of keys and values, and walks over the queries that see them, in all heads of the
// group. It starts at the last, so the blocks of a sample read the same queries at about the same time.
// Scores are [keys, queries] here, which makes them the left operand of both gradients.
template <int Size>
__global__ void __launch_bounds__(block_threads)
    differentiate_keys(Problem problem, Schedule schedule, Gradients gradients) {
  using Stage = QueryStage<Size>;
  const int first_key = schedule.first_token();
  if (first_key >= problem.k.tokens) return;
  const int kv_head = schedule.head();
  const int first_head = kv_head * problem.group;
  const KeyStage<Size> own(0);
  own.start_load(problem, first_key, kv_head);

  const int last_query = problem.samples.end_of_queries(problem.clamped(first_key + backward_rows - 1)) - 1;
  int first_query = last_query / Stage::queries * Stage::queries;
  int head = first_head;
  QueryStatistics loaded = Stage(0).start_load(problem, gradients, first_query, head);
  __shared__ Mask<1> mask;
  mask.set_for_keys(problem, first_key);
  Stage(0).finish_load(loaded);
  const Held<1, Size> k(own.k.of_warp());

  Sums<1, Size> d_k;
  Sums<1, Size> d_v;
  for (int turn = 0; first_query >= first_key; ++turn) {
    const Stage stage(turn);
    const Stage next(turn + 1);
    const int stage_query = first_query;
    if (++head == first_head + problem.group) {
      head = first_head;
      first_query -= Stage::queries;
    }
    if (first_query >= first_key) loaded = next.start_load(problem, gradients, first_query, head);
    auto scores = dot_rows<1>(k, stage.q);
    mask.apply(scores, stage_query);
    auto d_scores = dot_rows<1>(own.v.of_warp(), stage.d_out);
    differentiate_softmax(scores, d_scores, problem.exponent_scale, [&](int /*row*/, int column) {
      return stage.statistics[scores.warp_column(column)];
    });
    add_weighted_rows(d_v, scores, stage.d_out);
    add_weighted_rows(d_k, d_scores, stage.q);
    next.finish_load(loaded);
  }
  const int first_of_warp = first_key + (warp_index() * strip_rows);
  d_k.scale(problem.scale);
  own.k.of_warp().store(d_k, gradients.d_k, first_of_warp, kv_head);
  own.v.of_warp().store(d_v, gradients.d_v, first_of_warp, kv_head);
}

}  // namespace zrun::cuda::flash
