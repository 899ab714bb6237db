#pragma once

// What the flash kernels have in common: the tensors, which block takes which tile, and the mask.

#include <cmath>
#include <limits>
#include <numbers>

#include "compute/cuda/flash_tiles.cuh"
#include "compute/cuda/samples.cuh"

namespace zrun::cuda::flash {

constexpr float log2_e = std::numbers::log2e_v<float>;

// A [heads, tokens] f32 tensor.
struct QueryValues {
  explicit QueryValues(const Tensor& tensor) : data(tensor.row<float>()), stride(tensor.stride) {}

  __device__ float& at(int head, int query) const { return data[(head * stride) + query]; }

  float* data;
  int64_t stride;
};

struct Problem {
  explicit Problem(const op::Attention& op)
      : q(op.q),
        k(op.k),
        v(op.v),
        logsumexp(op.logsumexp),
        samples(op),
        head_size(static_cast<int>(op.head_size)),
        group(static_cast<int>(op.q.columns / op.k.columns)),
        scale(op.scale),
        exponent_scale(scale * log2_e) {}

  __device__ Head head(int index) const { return {index * head_size, head_size}; }

  // Rows past the end borrow the last token's bounds and statistics. Their results are dropped.
  __device__ int clamped(int token) const { return std::min(token, q.tokens - 1); }

  Heads q;
  Heads k;
  Heads v;
  QueryValues logsumexp;
  Samples samples;
  int head_size;
  int group;  // Query heads for each KV head.
  float scale;
  float exponent_scale;  // From q . k to a power of two.
};

// Gives each block a head and a tile of tokens. Blocks start roughly in order, and a long one that starts
// late leaves the GPU idle, so all samples' longest tiles come first. The host knows only the samples' mean
// length: where they differ the order is worse, but the results are the same.
class Schedule {
 public:
  enum class Longest { first_tile, last_tile };

  Schedule(const Problem& problem, int64_t heads, int tile_rows, Longest longest)
      : heads_(static_cast<int>(heads)), tile_rows_(tile_rows), longest_(longest) {
    const int64_t tiles = ceil_div(problem.q.tokens, tile_rows);
    run_tiles_ = static_cast<int>(ceil_div(tiles, problem.samples.count));
    runs_ = static_cast<int>(ceil_div(tiles, run_tiles_));
  }

  LaunchShape shape(int shared_bytes) const {
    return {dim3(heads_ * runs_ * run_tiles_), block_threads, shared_bytes};
  }

  // Heads vary fastest, so that a group reads its keys and values while they are in the cache.
  __device__ int head() const { return static_cast<int>(blockIdx.x) % heads_; }

  // Past the end for some blocks of the last run.
  __device__ int first_token() const {
    const int turn = static_cast<int>(blockIdx.x) / heads_;
    const int rank = turn / runs_;
    const int place = longest_ == Longest::first_tile ? rank : run_tiles_ - 1 - rank;
    return ((turn % runs_ * run_tiles_) + place) * tile_rows_;
  }

 private:
  int heads_;
  int tile_rows_;
  Longest longest_;
  int run_tiles_;  // A run of tiles stands for a sample.
  int runs_;
};

// For each of a block's rows of scores, the tokens that count among its columns. They live beside the rows of
// the block's own tile, because most tiles need no mask and the registers are full. A barrier must follow any
// write.
template <int Rows, int Size>
class Mask {
 public:
  static constexpr int warp_rows = Rows / block_warps;

  __device__ explicit Mask(const Tile<Rows, Size>& own) : own_(own) {}

  __device__ void set_for_queries(const Problem& problem, int first_query) const {
    if (thread_index() >= Rows) return;
    const int query = first_query + thread_index();
    span_of(thread_index()) = {problem.samples.first_key(problem.clamped(query)), query + 1};
  }

  __device__ void set_for_keys(const Problem& problem, int first_key) const {
    if (thread_index() >= Rows) return;
    const int key = first_key + thread_index();
    span_of(thread_index()) = {key, problem.samples.end_of_queries(problem.clamped(key))};
  }

  // Whether a row sees a token before this one.
  __device__ bool reaches_below(int token) const { return span_of(0).begin < token; }

  template <int Columns>
  __device__ void apply(Sums<warp_rows / strip_rows, Columns>& scores, int first_token) const {
    const int first_row = warp_index() * warp_rows;
    if (span_of(first_row + warp_rows - 1).begin <= first_token &&
        first_token + Columns <= span_of(first_row).end) {
      return;
    }
    const int first_of_lane = first_token + scores.warp_column(0);
#pragma unroll
    for (int row = 0; row < scores.lane_rows; ++row) {
      const Span span = span_of(first_row + scores.warp_row(row));
      const int begin = span.begin - first_of_lane;
      const int end = span.end - first_of_lane;
#pragma unroll
      for (int column = 0; column < scores.lane_columns; ++column) {
        const int place = scores.past_first(column);
        if (place < begin || place >= end) scores.at(row, column) = -std::numeric_limits<float>::infinity();
      }
    }
  }

 private:
  struct alignas(8) Span {
    int begin;
    int end;
  };

  __device__ Span& span_of(int row) const { return own_.template beside<Span>(row); }

  Tile<Rows, Size> own_;
};

}  // namespace zrun::cuda::flash
