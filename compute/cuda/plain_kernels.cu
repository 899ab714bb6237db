// Matmul and attention without tensor cores, for any shape and type. They serve what the fast
// kernels cannot, and are what those are checked against.

#include <limits>

#include "compute/cuda/packs.cuh"
#include "compute/cuda/samples.cuh"

namespace zrun::cuda {
namespace {

// The dot product of `size` elements of two rows, starting at the given places.
__device__ float dot(const Matrix& left, Place in_left, const Matrix& right, Place in_right, int64_t size) {
  float sum = 0;
  for (int64_t first = 0; first < size; first += pack_elements) {
    const Place part = place_at(0, first, size);
    sum = add_products(left.load(part.in_row(in_left.row).shifted(in_left.column)),
                       right.load(part.in_row(in_right.row).shifted(in_right.column)), sum);
  }
  return sum;
}

__global__ void plain_matmul_kernel(Packs packs, int64_t depth, Matrix a, Matrix b, Transpose transpose,
                                    float alpha, Matrix bias, Matrix addend, Matrix out) {
  const Place at = packs.own();
  if (at.count == 0) return;
  Pack sum{};
  if (transpose == Transpose::b) {
    sum = make_pack([&](int i) { return i < at.count ? dot(a, {at.row}, b, {at.column + i}, depth) : 0; });
  } else {
    for (int64_t k = 0; k < depth; ++k) {
      const float left = transpose == Transpose::a ? a.get(k, at.row) : a.get(at.row, k);
      const Pack right = b.load(at.in_row(k));
      sum = make_pack([&](int i) { return std::fma(left, right[i], sum[i]); });
    }
  }
  sum = (sum * alpha) + bias.load_or_zero(static_cast<bool>(bias), at.in_row(0));
  out.store(at, sum + addend.load_or_zero(static_cast<bool>(addend), at));
}

// In the attention kernels a block is one warp, and works on one head of one token. Each lane weighs one of
// 32 other tokens, and then all add up those tokens' rows.
using Weights = std::array<float, warp_lanes>;

// A lane's share of a head's sums. A wider head than one block can hold is cut along the grid's z.
class HeadSums {
 public:
  static constexpr int lane_elements = 4;
  static constexpr int block_elements = lane_elements * warp_lanes;

  __device__ explicit HeadSums(int64_t head_size) : size_(head_size) {}

  __device__ void scale(float factor) {
    for (float& sum : sums_) sum *= factor;
  }

  __device__ void add_rows(const Weights& weights, int count, const Matrix& rows, Place first) {
    for (int row = 0; row < count; ++row) {
      for_own_columns([&](float& sum, int64_t column) {
        sum = std::fma(weights[row], rows.get(first.row + row, first.column + column), sum);
      });
    }
  }

  __device__ void store(const Matrix& out, Place head) {
    for_own_columns([&](float& sum, int64_t column) { out.set(head.row, head.column + column, sum); });
  }

 private:
  template <class Visit>
  __device__ void for_own_columns(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < lane_elements; ++i) {
      const int64_t column = (int64_t{blockIdx.z} * block_elements) + (int64_t{i} * warp_lanes) + threadIdx.x;
      if (column < size_) visit(sums_[i], column);
    }
  }

  int64_t size_;
  std::array<float, lane_elements> sums_{};
};

struct Forward {
  explicit Forward(const op::Attention& op)
      : q(op.q),
        k(op.k),
        v(op.v),
        out(op.out),
        logsumexp(op.logsumexp),
        samples(op),
        size(op.head_size),
        group(op.q.columns / op.k.columns),
        scale(op.scale) {}

  __device__ Place in_q(int64_t query, int64_t head) const { return {query, head * size}; }
  __device__ Place in_k(int64_t key, int64_t head) const { return {key, head / group * size}; }
  __device__ float score(int query, int key, int64_t head) const {
    return dot(q, in_q(query, head), k, in_k(key, head), size) * scale;
  }

  Matrix q;
  Matrix k;
  Matrix v;
  Matrix out;
  Matrix logsumexp;
  Samples samples;
  int64_t size;
  int64_t group;
  float scale;
};

struct Backward : Forward {
  explicit Backward(const op::AttentionBackward& op)
      : Forward(op.forward), d_out(op.d_out), row_dots(op.row_dots) {}

  __device__ float probability(int query, int key, int64_t head) const {
    return std::exp(score(query, key, head) - logsumexp.get(head, query));
  }
  // The gradient of q . k, over the probability.
  __device__ float slope(int query, int key, int64_t head) const {
    return (dot(d_out, in_q(query, head), v, in_k(key, head), size) - row_dots.get(head, query)) * scale;
  }

  Matrix d_out;
  Matrix row_dots;
};

__device__ int lanes_before(int first, int end) {
  return end - first < warp_lanes ? end - first : warp_lanes;
}

// Online softmax attention for one head of one query, which takes the keys 32 at a time.
class RunningAttention {
 public:
  __device__ explicit RunningAttention(int64_t head_size) : weighted_(head_size) {}

  // `column` is where the head starts in `v`.
  template <class Score>
  __device__ void add(Range keys, const Score& score_of, const Matrix& v, int64_t column) {
    __shared__ Weights scores;
    __shared__ Weights weights;
    const auto lane = static_cast<int>(threadIdx.x);
    const auto end = static_cast<int>(keys.end);
    for (auto first = static_cast<int>(keys.begin); first < end; first += warp_lanes) {
      const int count = lanes_before(first, end);
      if (lane < count) scores[lane] = score_of(first + lane);
      __syncthreads();
      const float before = largest_;
      for (int i = 0; i < count; ++i) largest_ = std::fmax(largest_, scores[i]);
      if (lane < count) weights[lane] = std::exp(scores[lane] - largest_);
      __syncthreads();
      const float correction = std::exp(before - largest_);
      sum_ *= correction;
      for (int i = 0; i < count; ++i) sum_ += weights[i];
      weighted_.scale(correction);
      weighted_.add_rows(weights, count, v, {first, column});
    }
  }

  __device__ void finish_into(const Matrix& out, Place head) {
    weighted_.scale(1 / sum_);
    weighted_.store(out, head);
  }

  __device__ float logsumexp() const { return largest_ + std::log(sum_); }

 private:
  HeadSums weighted_;
  float largest_ = std::numeric_limits<float>::lowest();
  float sum_ = 0;
};

__global__ void plain_attention_kernel(Forward op) {
  const auto query = static_cast<int>(blockIdx.x);
  const int64_t head = blockIdx.y;
  const auto score_of = [&](int key) { return op.score(query, key, head); };
  RunningAttention attention(op.size);
  attention.add({op.samples.first_key(query), query + 1}, score_of, op.v, op.in_k(0, head).column);
  attention.finish_into(op.out, op.in_q(query, head));
  if (threadIdx.x == 0 && blockIdx.z == 0) op.logsumexp.set(head, query, attention.logsumexp());
}

struct Cache {
  Matrix keys;
  Matrix values;
  const CacheRows* rows;
};

__global__ void store_in_cache_kernel(Packs packs, Matrix k, Matrix v, Cache cache) {
  const Place at = packs.own();
  if (at.count == 0) return;
  const Place newest = at.in_row(cache.rows[at.row].response_end - 1);
  cache.keys.store(newest, k.load(at));
  cache.values.store(newest, v.load(at));
}

__global__ void cached_attention_kernel(Matrix q, Cache cache, int64_t size, int64_t group, float scale,
                                        int64_t window, Matrix out) {
  const Place head{blockIdx.x, blockIdx.y * size};
  const int64_t kv_column = blockIdx.y / group * size;
  const auto score_of = [&](int key) { return dot(q, head, cache.keys, {key, kv_column}, size) * scale; };
  const CacheRows rows = cache.rows[head.row];
  RunningAttention attention(size);
  attention.add(rows.prompt_seen(window), score_of, cache.values, kv_column);
  attention.add(rows.response_seen(window), score_of, cache.values, kv_column);
  attention.finish_into(out, head);
}

__global__ void plain_query_gradient_kernel(Backward op, Matrix d_q) {
  __shared__ Weights d_scores;
  const auto query = static_cast<int>(blockIdx.x);
  const int64_t head = blockIdx.y;
  HeadSums sums(op.size);
  for (int first = op.samples.first_key(query); first <= query; first += warp_lanes) {
    const int key = first + static_cast<int>(threadIdx.x);
    if (key <= query) d_scores[threadIdx.x] = op.probability(query, key, head) * op.slope(query, key, head);
    __syncthreads();
    sums.add_rows(d_scores, lanes_before(first, query + 1), op.k, op.in_k(first, head));
    __syncthreads();
  }
  sums.store(d_q, op.in_q(query, head));
}

__global__ void plain_key_gradient_kernel(Backward op, Matrix d_k, Matrix d_v) {
  __shared__ Weights probabilities;
  __shared__ Weights d_scores;
  const auto key = static_cast<int>(blockIdx.x);
  const int end = op.samples.end_of_queries(key);
  const int64_t first_head = blockIdx.y * op.group;
  HeadSums key_sums(op.size);
  HeadSums value_sums(op.size);
  for (int64_t head = first_head; head < first_head + op.group; ++head) {
    for (int first = key; first < end; first += warp_lanes) {
      if (const int query = first + static_cast<int>(threadIdx.x); query < end) {
        probabilities[threadIdx.x] = op.probability(query, key, head);
        d_scores[threadIdx.x] = probabilities[threadIdx.x] * op.slope(query, key, head);
      }
      __syncthreads();
      key_sums.add_rows(d_scores, lanes_before(first, end), op.q, op.in_q(first, head));
      value_sums.add_rows(probabilities, lanes_before(first, end), op.d_out, op.in_q(first, head));
      __syncthreads();
    }
  }
  key_sums.store(d_k, op.in_k(key, first_head));
  value_sums.store(d_v, op.in_k(key, first_head));
}

// Neighbouring threads read neighbouring packs of a head, so that the loads coalesce.
constexpr int dot_lanes = 4;

__global__ void row_dots_kernel(Backward op, int64_t tokens, int64_t heads) {
  const int64_t index = ((int64_t{blockIdx.x} * blockDim.x) + threadIdx.x) / dot_lanes;
  const int64_t token = index / heads;
  const int64_t head = index - (token * heads);
  const int64_t part = threadIdx.x % dot_lanes;
  float sum = 0;
  for (int64_t first = part * pack_elements; token < tokens && first < op.size;
       first += int64_t{dot_lanes} * pack_elements) {
    const Place at = place_at(token, first, op.size).shifted(head * op.size);
    sum = add_products(op.out.load(at), op.d_out.load(at), sum);
  }
  for (int distance = dot_lanes / 2; distance > 0; distance /= 2) {
    sum += __shfl_xor_sync(all_lanes, sum, distance);
  }
  if (token < tokens && part == 0) op.row_dots.set(head, token, sum);
}

LaunchShape warp_for_each_head(const Tensor& heads, int64_t head_size) {
  return {dim3(static_cast<unsigned>(heads.rows), static_cast<unsigned>(heads.columns / head_size),
               static_cast<unsigned>(ceil_div(head_size, HeadSums::block_elements))),
          warp_lanes};
}

}  // namespace

void execute(const Queue& queue, const op::Matmul& op) {
  launch_on_packs(plain_matmul_kernel, queue, packs_of(op.out),
                  op.transpose == Transpose::a ? op.a.rows : op.a.columns, op.a, op.b, op.transpose, op.alpha,
                  op.bias, op.addend, op.out);
}

void execute(const Queue& queue, const op::Attention& op) {
  launch(plain_attention_kernel, warp_for_each_head(op.q, op.head_size), queue.stream, Forward(op));
}

void execute(const Queue& queue, const op::CachedAttention& op) {
  const Cache cache{op.keys, op.values, op.cache_rows.row<CacheRows>()};
  launch_on_packs(store_in_cache_kernel, queue, packs_of(op.k), op.k, op.v, cache);
  launch(cached_attention_kernel, warp_for_each_head(op.q, op.head_size), queue.stream, op.q, cache,
         op.head_size, op.q.columns / op.k.columns, op.scale, op.window, op.out);
}

void compute_row_dots(const Queue& queue, const op::AttentionBackward& op) {
  const int64_t lanes = op.row_dots.elements() * dot_lanes;
  const int threads = threads_for(lanes, 256);
  launch(row_dots_kernel, {static_cast<unsigned>(ceil_div(lanes, threads)), threads}, queue.stream,
         Backward(op), op.row_dots.columns, op.row_dots.rows);
}

void execute(const Queue& queue, const op::AttentionBackward& op) {
  const int64_t size = op.forward.head_size;
  compute_row_dots(queue, op);
  launch(plain_query_gradient_kernel, warp_for_each_head(op.d_q, size), queue.stream, Backward(op), op.d_q);
  launch(plain_key_gradient_kernel, warp_for_each_head(op.d_k, size), queue.stream, Backward(op), op.d_k,
         op.d_v);
}

}  // namespace zrun::cuda
