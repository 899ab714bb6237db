// Attention in tiles, as in FlashAttention: scores exist one tile at a time, and are computed again for the
// backward pass from each query's log-sum-exp.

#include <array>
#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "compute/cpu/attention.cpp"
#include <hwy/foreach_target.h>

#include "compute/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace zrun::cpu::HWY_NAMESPACE {
namespace {

// A short side along the causal diagonal wastes little on masked scores; a long side keeps sgemm efficient.
constexpr int64_t short_side = 64;
constexpr int64_t long_side = 256;

enum Slot : size_t { q_slot, k_slot, v_slot, d_out_slot, scores_slot, d_scores_slot, sum_slot, d_v_slot };

Tensor head_tile(const Tensor& tensor, Range tokens, int64_t head, int64_t head_size) {
  return tensor.block(tokens, Range{0, head_size}.shifted(head * head_size));
}

Range keys_seen_by(Range queries, Range sample, int64_t window) {
  return {window > 0 ? std::max(sample.begin, queries.begin - window + 1) : sample.begin, queries.end};
}

Range queries_that_see(Range keys, Range sample, int64_t window) {
  return {keys.begin, window > 0 ? std::min(sample.end, keys.end + window - 1) : sample.end};
}

// The part of `tokens` inside `tile`, counted from the tile's start.
Range within(Range tokens, Range tile) {
  const Range common = tokens.overlap(tile);
  return common.empty() ? Range{} : common.shifted(-tile.begin);
}

void zero_outside(const Tensor& tile, int64_t row, Range kept) {
  auto* values = tile.row<float>(row);
  std::fill(values, values + kept.begin, 0.0F);
  std::fill(values + kept.end, values + tile.columns, 0.0F);
}

// Online softmax attention for up to short_side queries, which takes the keys a tile at a time.
class RunningAttention {
 public:
  RunningAttention(const Tensor& q, float scale)
      : q_(widened_tile(q, q_slot)), scale_(scale), weighted_(scratch_tile(sum_slot, q.rows, q.columns)) {
    zero_tile(weighted_);
    largest_.fill(std::numeric_limits<float>::lowest());
  }

  // seen_by(query) gives rows of the tile.
  template <class Seen>
  void add(const Tensor& k, const Tensor& v, const Seen& seen_by) {
    const Tensor scores = scratch_tile(scores_slot, q_.rows, k.rows);
    multiply_tiles(q_, widened_tile(k, k_slot), scores, Transpose::b, scale_, false);
    for (int64_t row = 0; row < q_.rows; ++row) {
      const Range seen = seen_by(row);
      const float new_largest = largest_of(Row(scores, row), seen, largest_[row]);
      if (sums_[row] > 0 && new_largest > largest_[row]) {
        const float correction = std::exp(largest_[row] - new_largest);
        sums_[row] *= correction;
        scale_row(Row(weighted_, row), correction, Row(weighted_, row), q_.columns);
      }
      largest_[row] = new_largest;
      sums_[row] += exponentiate(Row(scores, row), seen, new_largest);
      zero_outside(scores, row, seen);
    }
    multiply_tiles(scores, widened_tile(v, v_slot), weighted_, Transpose::neither, 1, true);
  }

  void store(const Tensor& out) const {
    for (int64_t row = 0; row < q_.rows; ++row) {
      scale_row(Row(weighted_, row), 1 / sums_[row], Row(out, row), q_.columns);
    }
  }

  float logsumexp(int64_t row) const { return largest_[row] + std::log(sums_[row]); }

 private:
  Tensor q_;
  float scale_;
  Tensor weighted_;
  std::array<float, short_side> largest_{};
  std::array<float, short_side> sums_{};
};

void attend_queries(const op::Attention& op, Range sample, Range queries, int64_t head) {
  const int64_t size = op.head_size;
  const int64_t kv_head = head / (op.q.columns / op.k.columns);
  RunningAttention attention(head_tile(op.q, queries, head, size), op.scale);
  for_each_chunk(keys_seen_by(queries, sample, op.window), long_side, [&](Range keys) HWY_ATTR {
    const auto seen_by = [&](int64_t row) HWY_ATTR {
      return within(keys_seen_by(Range{row, row + 1}.shifted(queries.begin), sample, op.window), keys);
    };
    attention.add(head_tile(op.k, keys, kv_head, size), head_tile(op.v, keys, kv_head, size), seen_by);
  });
  attention.store(head_tile(op.out, queries, head, size));
  for (int64_t row = 0; row < queries.size(); ++row) {
    op.logsumexp.row<float>(head)[queries.begin + row] = attention.logsumexp(row);
  }
}

// The query heads of a KV head are the rows of one tile, so the cache is read once for all of them.
void attend_to_cache(const op::CachedAttention& op, int64_t sequence, int64_t kv_head) {
  const int64_t size = op.head_size;
  const int64_t group = op.q.columns / op.k.columns;
  const Range token{sequence, sequence + 1};
  const CacheRows rows = op.cache_rows.row<CacheRows>()[sequence];
  const Range newest{rows.response_end - 1, rows.response_end};
  convert_tile(head_tile(op.k, token, kv_head, size), head_tile(op.keys, newest, kv_head, size));
  convert_tile(head_tile(op.v, token, kv_head, size), head_tile(op.values, newest, kv_head, size));

  const Tensor q = head_tile(op.q, token, kv_head, group * size).shaped(group, size);
  const Tensor out = head_tile(op.out, token, kv_head, group * size).shaped(group, size);
  for_each_chunk({0, group}, short_side, [&](Range heads) HWY_ATTR {
    RunningAttention attention(q.row_range(heads), op.scale);
    for (const Range seen : {rows.prompt_seen(op.window), rows.response_seen(op.window)}) {
      for_each_chunk(seen, long_side, [&](Range keys) HWY_ATTR {
        attention.add(head_tile(op.keys, keys, kv_head, size), head_tile(op.values, keys, kv_head, size),
                      [&](int64_t /*row*/) HWY_ATTR { return Range{0, keys.size()}; });
      });
    }
    attention.store(out.row_range(heads));
  });
}

void attend_head(const op::Attention& op, Range sample, int64_t head) {
  for_each_chunk(sample, short_side,
                 [&](Range queries) HWY_ATTR { attend_queries(op, sample, queries, head); });
}

struct KeyTile {
  Range tokens;
  Tensor k;
  Tensor v;
  Tensor d_k;
  Tensor d_v;
};

// Tiles are [keys, queries] here, which puts each query's statistics along a row, where vectors can load
// them.
void backpropagate_tile(const op::AttentionBackward& op, Range sample, const KeyTile& keys, Range queries,
                        int64_t head) {
  const op::Attention& forward = op.forward;
  const int64_t size = forward.head_size;
  const float scale = forward.scale;
  const Tensor q = widened_tile(head_tile(forward.q, queries, head, size), q_slot);
  const Tensor d_out = widened_tile(head_tile(op.d_out, queries, head, size), d_out_slot);
  const Tensor scores = scratch_tile(scores_slot, keys.k.rows, q.rows);
  const Tensor d_scores = scratch_tile(d_scores_slot, keys.k.rows, q.rows);
  multiply_tiles(keys.k, q, scores, Transpose::b, scale, false);
  multiply_tiles(keys.v, d_out, d_scores, Transpose::b, 1, false);

  const Row logsumexp(forward.logsumexp.block({head, head + 1}, queries));
  const Row row_dots(op.row_dots.block({head, head + 1}, queries));
  for (int64_t row = 0; row < scores.rows; ++row) {
    const Range key = Range{row, row + 1}.shifted(keys.tokens.begin);
    const Range seen = within(queries_that_see(key, sample, forward.window), queries);
    const Row score(scores, row);
    const Row d_score(d_scores, row);
    for_each_vector(seen, [&](Lanes at) HWY_ATTR {
      const Vector probability = exponential(score.load(at) - logsumexp.load(at));
      score.store(probability, at);
      d_score.store(probability * (d_score.load(at) - row_dots.load(at)) * splat(scale), at);
    });
    zero_outside(scores, row, seen);
    zero_outside(d_scores, row, seen);
  }
  multiply_tiles(scores, d_out, keys.d_v, Transpose::neither, 1, true);
  multiply_tiles(d_scores, q, keys.d_k, Transpose::neither, 1, true);
  multiply_tiles(d_scores, keys.k, head_tile(op.d_q_sums, queries, head, size), Transpose::a, 1, true);
}

// One thread takes all the query heads of a KV head, so every sum has one order.
void backpropagate_group(const op::AttentionBackward& op, Range sample, int64_t kv_head) {
  const op::Attention& forward = op.forward;
  const int64_t size = forward.head_size;
  const int64_t group = forward.q.columns / forward.k.columns;
  const Range heads = Range{0, group}.shifted(kv_head * group);
  for (int64_t head = heads.begin; head < heads.end; ++head) {
    const Tensor out = head_tile(forward.out, sample, head, size);
    const Tensor d_out = head_tile(op.d_out, sample, head, size);
    for (int64_t row = 0; row < out.rows; ++row) {
      op.row_dots.row<float>(head)[sample.begin + row] = dot(Row(out, row), Row(d_out, row), size);
    }
  }
  const Tensor d_q_sums = head_tile(op.d_q_sums, sample, kv_head, group * size);
  zero_tile(d_q_sums);

  for_each_chunk(sample, short_side, [&](Range tokens) HWY_ATTR {
    const KeyTile keys{.tokens = tokens,
                       .k = widened_tile(head_tile(forward.k, tokens, kv_head, size), k_slot),
                       .v = widened_tile(head_tile(forward.v, tokens, kv_head, size), v_slot),
                       .d_k = scratch_tile(sum_slot, tokens.size(), size),
                       .d_v = scratch_tile(d_v_slot, tokens.size(), size)};
    zero_tile(keys.d_k);
    zero_tile(keys.d_v);
    for (int64_t head = heads.begin; head < heads.end; ++head) {
      for_each_chunk(queries_that_see(tokens, sample, forward.window), long_side,
                     [&](Range queries) HWY_ATTR { backpropagate_tile(op, sample, keys, queries, head); });
    }
    convert_tile(keys.d_k, head_tile(op.d_k, tokens, kv_head, size));
    convert_tile(keys.d_v, head_tile(op.d_v, tokens, kv_head, size));
  });
  convert_tile(d_q_sums, head_tile(op.d_q, sample, kv_head, group * size));
}

}  // namespace
}  // namespace zrun::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace zrun::cpu {

HWY_EXPORT(attend_head);
HWY_EXPORT(attend_to_cache);
HWY_EXPORT(backpropagate_group);

namespace {

template <class Task>
void for_each_sample_and_head(Workers& workers, const Tensor& sample_starts, int64_t heads,
                              const Task& task) {
  workers.for_each((sample_starts.columns - 1) * heads, [&](int64_t index) {
    const int32_t* start = sample_starts.row<int32_t>() + (index / heads);
    task(Range{start[0], start[1]}, index % heads);
  });
}

}  // namespace

void execute(Workers& workers, const op::Attention& op) {
  for_each_sample_and_head(
      workers, op.sample_starts, op.q.columns / op.head_size,
      [&](Range sample, int64_t head) { HWY_DYNAMIC_DISPATCH(attend_head)(op, sample, head); });
}

void execute(Workers& workers, const op::CachedAttention& op) {
  const int64_t kv_heads = op.k.columns / op.head_size;
  workers.for_each(op.q.rows * kv_heads, [&](int64_t index) {
    HWY_DYNAMIC_DISPATCH(attend_to_cache)(op, index / kv_heads, index % kv_heads);
  });
}

void execute(Workers& workers, const op::AttentionBackward& op) {
  for_each_sample_and_head(
      workers, op.forward.sample_starts, op.d_k.columns / op.forward.head_size,
      [&](Range sample, int64_t kv_head) { HWY_DYNAMIC_DISPATCH(backpropagate_group)(op, sample, kv_head); });
}

}  // namespace zrun::cpu
#endif
