#pragma once

// The backward pass's kernels for d_k and d_v. A block keeps a tile of keys and values, and walks over the
// queries that see them. Scores are [keys, queries] here, which makes them the left operand of both
// gradients.

#include "compute/cuda/flash_backward.cuh"

namespace zrun::cuda::flash {

// A wide head's d_k and d_v do not fit the registers together, so they get a block each.
template <int Size>
constexpr int key_tile_blocks = Size <= largest_narrow_size ? 1 : 2;

// With few KV heads and tokens there are too few tiles of keys to fill a GPU, so the query heads of a group
// are split among several blocks. These write fp32 sums to the workspace, and add_splits() adds them in
// order.
class HeadSplits {
 public:
  // `blocks` is the size of the grid without a split.
  HeadSplits(const op::Attention& op, int64_t blocks, const Tensor& workspace)
      : sums_(workspace.row<float>()),
        tokens_(static_cast<int>(op.k.rows)),
        columns_(static_cast<int>(op.k.columns)) {
    // Under the causal mask the longest block takes twice the mean. So it takes twice the blocks that run at
    // once to keep a GPU busy until that one ends, and an H100 runs 264. The count must not come from the GPU
    // at hand, or the bits would. It also bounds the sums: under 1,024 blocks write at most 64 KiB each.
    constexpr int64_t wanted_blocks = 512;
    // With fewer queries a block would spend its time on writing its sums.
    constexpr int64_t least_queries = 128;
    const int64_t group = op.q.columns / op.k.columns;
    const int64_t most = std::clamp<int64_t>(group * tokens_ / least_queries, 1, group);
    count_ = static_cast<int>(std::min(ceil_div(wanted_blocks, blocks), most));
    expect(count_ == 1 || int64_t{2} * count_ * op.k.elements() <= workspace.elements(),
           "a workspace with room for attention's partial sums");
  }

  __host__ __device__ int count() const { return count_; }
  __host__ __device__ int row_pieces() const { return columns_ / piece_elements; }

  // The sums are [count, 2, tokens, columns], with d_k first.
  __device__ float* at(int split, bool of_keys, int token, int column) const {
    const int row = (((split * 2) + (of_keys ? 0 : 1)) * tokens_) + token;
    return sums_ + ((row * columns_) + column);
  }

  // Whole warp. `own` is a tile that the block is done with.
  template <int Size>
  __device__ void store(Sums<1, Size>& sums, bool of_keys, const Gradients& gradients, int first_key,
                        Head kv_head, int split, const Tile<backward_rows, Size>& own) const {
    const Heads target = of_keys ? gradients.d_k : gradients.d_v;
    const int first_of_warp = first_key + (warp_index() * strip_rows);
    if (count_ == 1) {
      own.of_warp().store(sums, target, first_of_warp, kv_head);
    } else if (first_of_warp < tokens_) {
      sums.store(at(split, of_keys, first_of_warp, kv_head.first_column), columns_, tokens_ - first_of_warp,
                 kv_head.size);
    }
  }

 private:
  float* sums_;
  int tokens_;
  int columns_;
  int count_;
};

// A thread takes a piece, of d_k in the grid's first row and of d_v in its second.
static __global__ void __launch_bounds__(block_threads) add_splits(HeadSplits splits, Gradients gradients) {
  const bool of_keys = blockIdx.y == 0;
  const Heads target = of_keys ? gradients.d_k : gradients.d_v;
  const int piece = (static_cast<int>(blockIdx.x) * block_threads) + thread_index();
  const int token = piece / splits.row_pieces();
  const int column = piece % splits.row_pieces() * piece_elements;
  if (token >= target.tokens) return;
  PieceSum sum;
  for (int split = 0; split < splits.count(); ++split) sum.add(splits.at(split, of_keys, token, column), 1);
  sum.store(target.at(token, column));
}

// The pairs of a query head and a tile of queries that a block visits. The splits take them in turns, which
// keeps them equally long even where they do not divide the group. The walk starts at the last queries, so
// the blocks of a sample read the same ones at about the same time.
template <int Queries>
struct QueryWalk {
  // `place` counts the splits of all KV heads.
  __device__ QueryWalk(const Problem& problem, const HeadSplits& splits, int first_key, int place)
      : head((place / splits.count() * problem.group) + (place % splits.count())),
        end_head(((place / splits.count()) + 1) * problem.group) {
    const int last_key = problem.clamped(first_key + backward_rows - 1);
    first_query = (problem.samples.end_of_queries(last_key) - 1) / Queries * Queries;
  }

  __device__ void advance(const Problem& problem, const HeadSplits& splits) {
    head += splits.count();
    if (head < end_head) return;
    head -= problem.group;
    first_query -= Queries;
  }

  // One query's for each of the first threads. They lack the alignment for start_copy(), so they wait in
  // registers until finish_load().
  __device__ QueryStatistics statistics(const Problem& problem, const Gradients& gradients) const {
    if (thread_index() >= Queries) return {};
    return load_statistics(problem, gradients, head, first_query + thread_index());
  }

  int head;
  int end_head;
  int first_query;
};

// Whole block. Puts the queries' statistics beside a tile's rows, and waits for all copies.
template <int Queries, int Size>
__device__ void finish_load(const Tile<Queries, Size>& tile, QueryStatistics loaded) {
  if (thread_index() < Queries) tile.template beside<QueryStatistics>(thread_index()) = loaded;
  await_copies<0>();
  __syncthreads();
}

// Reads them again, by a lane's row and column of scores.
template <int Queries, int Size>
__device__ auto statistics_beside(const Tile<Queries, Size>& tile) {
  return [tile](int /*row*/, int column) {
    return tile.template beside<QueryStatistics>(Sums<1, Queries>::warp_column(column));
  };
}

// As many as the registers can hold the scores of, beside the gradients.
template <int Size>
constexpr int key_gradient_queries = Size <= 64 ? 64 : 32;

// Only narrow heads leave room for a double buffer of queries.
template <int Size>
constexpr int key_gradient_shared_bytes =
    2 *
    Tile<backward_rows + ((Size <= largest_narrow_size ? 2 : 1) * key_gradient_queries<Size>), Size>::bytes;

// One half of a double buffer: it is filled while the other half is in use.
template <int Size>
struct QueryStage {
  static constexpr int queries = key_gradient_queries<Size>;
  using Rows = Tile<queries, Size>;

  __device__ QueryStage(Bf16* both, int turn) : q{both + ((turn & 1) * 2 * Rows::elements)}, d_out{q.end()} {}

  __device__ QueryStatistics start_load(const Problem& problem, const Gradients& gradients,
                                        const QueryWalk<queries>& walk) const {
    q.start_load(problem.q, walk.first_query, problem.head(walk.head));
    d_out.start_load(gradients.d_out, walk.first_query, problem.head(walk.head));
    commit_copies();
    return walk.statistics(problem, gradients);
  }

  Rows q;
  Rows d_out;
};

template <int Size>
__global__ void __launch_bounds__(block_threads)
    differentiate_keys(Problem problem, Schedule schedule, Gradients gradients, HeadSplits splits) {
  using Stage = QueryStage<Size>;
  const int first_key = schedule.first_token();
  if (first_key >= problem.k.tokens) return;
  const int place = schedule.head();
  const int split = place % splits.count();
  const Head kv_head = problem.head(place / splits.count());
  const Tile<backward_rows, Size> k{dynamic_shared<Bf16>()};
  const Tile<backward_rows, Size> v{k.end()};
  k.start_load(problem.k, first_key, kv_head);
  v.start_load(problem.v, first_key, kv_head);

  QueryWalk<Stage::queries> walk(problem, splits, first_key, place);
  const Stage first(v.end(), 0);
  QueryStatistics loaded = first.start_load(problem, gradients, walk);
  const Mask mask(k);
  mask.set_for_keys(problem, first_key);
  finish_load(first.q, loaded);
  const Held<1, Size> own_k(k.of_warp());

  Sums<1, Size> d_k;
  Sums<1, Size> d_v;
  for (int turn = 0; walk.first_query >= first_key; ++turn) {
    const Stage stage(v.end(), turn);
    const Stage next(v.end(), turn + 1);
    const int first_query = walk.first_query;
    walk.advance(problem, splits);
    if (walk.first_query >= first_key) loaded = next.start_load(problem, gradients, walk);
    auto scores = dot_rows<1>(own_k, stage.q);
    mask.apply(scores, first_query);
    auto d_scores = dot_rows<1>(v.of_warp(), stage.d_out);
    differentiate_softmax(scores, d_scores, problem.exponent_scale, statistics_beside(stage.q));
    add_weighted_rows(d_v, scores, stage.d_out);
    add_weighted_rows(d_k, d_scores, stage.q);
    finish_load(next.q, loaded);
  }
  d_k.scale(problem.scale);
  splits.store(d_k, true, gradients, first_key, kv_head, split, k);
  splits.store(d_v, false, gradients, first_key, kv_head, split, v);
}

// Even blocks compute d_k, and odd ones d_v. Each needs one of q and d_out only for its first matmul, so that
// tile and the other can arrive in turns, without a double buffer.
template <int Size>
__global__ void __launch_bounds__(block_threads)
    differentiate_wide_keys(Problem problem, Schedule schedule, Gradients gradients, HeadSplits splits) {
  constexpr int queries = key_gradient_queries<Size>;
  const int first_key = schedule.first_token();
  if (first_key >= problem.k.tokens) return;
  const bool of_keys = schedule.head() % 2 == 0;
  const int place = schedule.head() / 2;
  const int split = place % splits.count();
  const Head kv_head = problem.head(place / splits.count());
  const Heads early_source = of_keys ? gradients.d_out : problem.q;
  const Heads late_source = of_keys ? problem.q : gradients.d_out;
  const Tile<backward_rows, Size> k{dynamic_shared<Bf16>()};
  const Tile<backward_rows, Size> v{k.end()};
  const Tile<queries, Size> early{v.end()};
  const Tile<queries, Size> late{early.end()};
  k.start_load(problem.k, first_key, kv_head);
  if (of_keys) v.start_load(problem.v, first_key, kv_head);

  QueryWalk<queries> walk(problem, splits, first_key, place);
  early.start_load(early_source, walk.first_query, problem.head(walk.head));
  commit_copies();
  const Mask mask(k);
  mask.set_for_keys(problem, first_key);

  Sums<1, Size> sums;
  while (walk.first_query >= first_key) {
    await_copies<0>();
    __syncthreads();
    late.start_load(late_source, walk.first_query, problem.head(walk.head));
    commit_copies();
    const QueryStatistics loaded = walk.statistics(problem, gradients);
    auto weights = dot_rows<1>((of_keys ? v : k).of_warp(), early);

    finish_load(late, loaded);
    const int first_query = walk.first_query;
    walk.advance(problem, splits);
    if (walk.first_query >= first_key) {
      early.start_load(early_source, walk.first_query, problem.head(walk.head));
    }
    commit_copies();
    if (of_keys) {
      auto scores = dot_rows<1>(k.of_warp(), late);
      mask.apply(scores, first_query);
      differentiate_softmax(scores, weights, problem.exponent_scale, statistics_beside(late));
    } else {
      mask.apply(weights, first_query);
      repeat_softmax(weights, problem.exponent_scale, statistics_beside(late));
    }
    add_weighted_rows(sums, weights, late);
  }
  if (of_keys) sums.scale(problem.scale);
  splits.store(sums, of_keys, gradients, first_key, kv_head, split, v);
}

}  // namespace zrun::cuda::flash
