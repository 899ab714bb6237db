#pragma once

// Attention for sampling, as in Flash-Decoding (Dao et al., 2023). A sequence has one query for each head, so
// its keys are split among blocks, and a second kernel combines their results in order. The splits depend on
// the sequence's own length alone, so its bits do not depend on the rest of the batch.

#include "compute/cuda/flash_forward.cuh"

namespace zrun::cuda::flash {

constexpr int most_kv_splits = 32;
constexpr int least_split_keys = 256;
constexpr int split_tile_keys = 64;

template <int Size>
constexpr int split_kv_shared_bytes = Tile<strip_rows + (2 * split_tile_keys), Size>::bytes;

// On one SM. Left to choose, ptxas spills registers to make room for a third block of the widest heads.
template <int Size>
constexpr int split_kv_resident_blocks = Size <= largest_narrow_size ? 4 : 2;

// The keys that a sequence's newest token sees, numbered without the gap between prompt and response.
struct SeenKeys {
  __device__ SeenKeys(const CacheRows& rows, int64_t window) {
    const Range prompt = rows.prompt_seen(window);
    const Range response = rows.response_seen(window);
    prompt_begin = static_cast<int>(prompt.begin);
    prompt_keys = static_cast<int>(prompt.size());
    response_begin = static_cast<int>(response.begin);
    count = prompt_keys + static_cast<int>(response.size());
    const auto share = static_cast<int>(round_up(ceil_div(count, most_kv_splits), split_tile_keys));
    split_keys = std::max(share, int{least_split_keys});
  }

  __device__ int splits() const { return ((count - 1) / split_keys) + 1; }
  __device__ int cache_row(int key) const {
    return key < prompt_keys ? prompt_begin + key : response_begin + (key - prompt_keys);
  }

  int prompt_begin;
  int prompt_keys;
  int response_begin;
  int count;
  int split_keys;
};

// Their keys or values as a tile's source. The newest is not in the cache yet, which saves a launch.
struct SeenRows {
  __device__ SeenRows(const SeenKeys& keys, const Heads& cached, const Heads& fresh, int sequence)
      : seen(keys), cache(cached), newest(static_cast<Bf16*>(fresh.at(sequence, 0))), tokens(keys.count) {}

  __device__ void* at(int key, int column) const {
    return key == tokens - 1 ? newest + column : cache.at(seen.cache_row(key), column);
  }

  SeenKeys seen;
  Heads cache;
  Bf16* newest;
  int tokens;
};

// The sequences of one launch.
struct Decoding {
  // What one sequence takes of the workspace.
  static int64_t workspace_elements(const op::CachedAttention& op) {
    return most_kv_splits * (op.q.columns + (op.q.columns / op.head_size));
  }

  Decoding(const op::CachedAttention& op, Range sequences, const Tensor& workspace)
      : q(op.q.row_range(sequences)),
        k(op.k.row_range(sequences)),
        v(op.v.row_range(sequences)),
        out(op.out.row_range(sequences)),
        keys(op.keys),
        values(op.values),
        cache_rows(op.cache_rows.row<CacheRows>() + sequences.begin),
        means(workspace.row<float>()),
        logsumexp(means + (sequences.size() * most_kv_splits * op.q.columns)),
        window(op.window),
        head_size(static_cast<int>(op.head_size)),
        heads(static_cast<int>(op.q.columns / op.head_size)),
        group(static_cast<int>(op.q.columns / op.k.columns)),
        group_strips(static_cast<int>(ceil_div(group, strip_rows))),
        exponent_scale(op.scale * log2_e) {}

  // Into `logsumexp`, and into the rows of `means`.
  __device__ int result_index(int sequence, int split, int head) const {
    return (((sequence * most_kv_splits) + split) * heads) + head;
  }

  // Some heads of a sequence's query as the rows of a tile's source.
  __device__ Heads query_rows(int sequence, int first_head, int count) const {
    Heads rows = q;
    rows.data = static_cast<Bf16*>(q.at(sequence, first_head * head_size));
    rows.row_bytes = head_size * sizeof(Bf16);
    rows.tokens = count;
    return rows;
  }

  Heads q;
  Heads k;
  Heads v;
  Heads out;
  Heads keys;
  Heads values;
  const CacheRows* cache_rows;
  float* means;      // Each split's attention over its own keys.
  float* logsumexp;  // Each split's log-sum-exp, to base two.
  int64_t window;
  int head_size;
  int heads;
  int group;
  int group_strips;
  float exponent_scale;
};

using SplitScores = Sums<1, split_tile_keys>;

__device__ inline void mask_columns_from(SplitScores& scores, int end) {
#pragma unroll
  for (int column = 0; column < SplitScores::lane_columns; ++column) {
    if (SplitScores::warp_column(column) < end) continue;
    scores.at(0, column) = scores.at(1, column) = -std::numeric_limits<float>::infinity();
  }
}

// Leaves of each weight what rounding it to bf16 loses.
__device__ inline void keep_rounding_errors(SplitScores& weights) {
#pragma unroll
  for (int column = 0; column < SplitScores::lane_columns; ++column) {
    const uint32_t pair = pack_bf16(weights.at(0, column), weights.at(1, column));
    weights.at(0, column) -= std::bit_cast<float>(pair << 16);
    weights.at(1, column) -= std::bit_cast<float>(pair & 0xffff0000U);
  }
}

// The grid's x is the sequence, so that those with one prompt read it while it is in the cache. Its y is a
// strip of a group's query heads, which share their keys, and its z is the first split of the block.
//
// Reading the cache limits this kernel, so arithmetic is spent freely. Every warp computes all scores and a
// quarter of the output's columns, so warps exchange nothing. A second matmul adds what rounding takes from
// the weights.
template <int Size>
__global__ void __launch_bounds__(block_threads, split_kv_resident_blocks<Size>)
    attend_to_splits(Decoding op) {
  constexpr int warp_columns = Size / block_warps;
  const auto sequence = static_cast<int>(blockIdx.x);
  const SeenKeys seen(op.cache_rows[sequence], op.window);
  if (static_cast<int>(blockIdx.z) >= seen.splits()) return;
  const int kv_index = static_cast<int>(blockIdx.y) / op.group_strips;
  const Head kv_head{kv_index * op.head_size, op.head_size};
  const int first_in_group = static_cast<int>(blockIdx.y) % op.group_strips * strip_rows;
  const int first_head = (kv_index * op.group) + first_in_group;
  const int heads = std::min(op.group - first_in_group, int{strip_rows});
  const int first_column = warp_index() * warp_columns;
  const SeenRows keys(seen, op.keys, op.k, sequence);
  const SeenRows values(seen, op.values, op.v, sequence);
  const Tile<strip_rows, Size> q{dynamic_shared<Bf16>()};
  const Tile<split_tile_keys, Size> k{q.end()};
  const Tile<split_tile_keys, Size> v{k.end()};
  const Tile<split_tile_keys, Size> v_of_warp{v.at(0, first_column)};
  q.start_load(op.query_rows(sequence, first_head, heads), 0, {0, op.head_size});

  for (auto split = static_cast<int>(blockIdx.z); split < seen.splits();
       split += static_cast<int>(gridDim.z)) {
    int first_key = split * seen.split_keys;
    const int end = first_key + std::min(seen.split_keys, seen.count - first_key);
    k.start_load(keys, first_key, kv_head);
    commit_copies();
    Sums<1, warp_columns> weighted;
    std::array<RunningSoftmax, 2> softmax;
    for (; first_key < end; first_key += split_tile_keys) {
      await_copies<0>();
      __syncthreads();
      v.start_load(values, first_key, kv_head);
      commit_copies();
      SplitScores scores = dot_rows<1>(q, k);
      mask_columns_from(scores, end - first_key);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        weighted.scale_row(row, softmax[row].weigh(scores, row, op.exponent_scale));
      }

      await_copies<0>();
      __syncthreads();
      if (first_key + split_tile_keys < end) k.start_load(keys, first_key + split_tile_keys, kv_head);
      commit_copies();
      add_weighted_rows(weighted, scores, v_of_warp);
      keep_rounding_errors(scores);
      add_weighted_rows(weighted, scores, v_of_warp);
    }

    const int result = op.result_index(sequence, split, first_head);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float sum = sum_of_row(softmax[row].lane_sum);
      weighted.scale_row(row, 1 / sum);
      if (warp_index() == 0 && lane_index() % 4 == 0 && weighted.warp_row(row) < heads) {
        op.logsumexp[result + weighted.warp_row(row)] = softmax[row].largest + std::log2(sum);
      }
    }
    weighted.store(op.means + ((result * op.head_size) + first_column), op.head_size, heads,
                   op.head_size - first_column);
  }
}

// A thread takes a piece of a sequence's output. The first threads also store its newest key and value.
static __global__ void __launch_bounds__(block_threads) combine_splits(Decoding op) {
  const auto sequence = static_cast<int>(blockIdx.x);
  const int column = ((static_cast<int>(blockIdx.y) * block_threads) + thread_index()) * piece_elements;
  const int head = column / op.head_size;
  if (head >= op.heads) return;
  const CacheRows rows = op.cache_rows[sequence];
  const int splits = SeenKeys(rows, op.window).splits();
  const auto logsumexp_of = [&](int split) { return op.logsumexp[op.result_index(sequence, split, head)]; };
  float largest = logsumexp_of(0);
  for (int split = 1; split < splits; ++split) largest = std::fmax(largest, logsumexp_of(split));
  float total = 0;
  for (int split = 0; split < splits; ++split) total += fast_exp2(logsumexp_of(split) - largest);
  const float inverse_total = 1 / total;
  PieceSum sum;
  for (int split = 0; split < splits; ++split) {
    sum.add(op.means + ((op.result_index(sequence, split, 0) * op.head_size) + column),
            fast_exp2(logsumexp_of(split) - largest) * inverse_total);
  }
  sum.store(op.out.at(sequence, column));

  if (head >= op.heads / op.group) return;
  const auto store_newest = [&](const Heads& fresh, const Heads& cache) {
    *static_cast<uint4*>(cache.at(rows.response_end - 1, column)) =
        *static_cast<const uint4*>(fresh.at(sequence, column));
  };
  store_newest(op.k, op.keys);
  store_newest(op.v, op.values);
}

}  // namespace zrun::cuda::flash
