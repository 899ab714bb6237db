#include "test/support/checks.h"
#include "test/support/workbench.h"

namespace zrun::test {
namespace {

// Attention and its gradients from whole rows of scores, in double precision.
struct PlainAttention {
  PlainAttention(Workbench& bench, const op::AttentionBackward& op, const std::vector<int32_t>& starts)
      : q(bench.read(op.forward.q)),
        k(bench.read(op.forward.k)),
        v(bench.read(op.forward.v)),
        d_out(bench.read(op.d_out)),
        size(op.forward.head_size) {
    const int64_t window = op.forward.window > 0 ? op.forward.window : q.rows;
    for (int64_t query = 0; query < q.rows; ++query) {
      const int64_t start = *(std::ranges::upper_bound(starts, query) - 1);
      for (int64_t head = 0; head < q.columns / size; ++head) {
        attend(query, {std::max(start, query - window + 1), query + 1}, head * size,
               head / (q.columns / k.columns) * size);
      }
    }
  }

  void attend(int64_t query, Range keys, int64_t head, int64_t kv_head) {
    const double scale = 1 / std::sqrt(size);
    std::vector<double> weights(keys.end);
    std::vector<double> d_weights(keys.end);
    double sum = 0;
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      double score = 0;
      for (int64_t i = 0; i < size; ++i) {
        score += q(query, head + i) * k(key, kv_head + i) * scale;
        d_weights[key] += d_out(query, head + i) * v(key, kv_head + i);
      }
      sum += weights[key] = std::exp(score);
    }
    const double mean = std::inner_product(weights.begin(), weights.end(), d_weights.begin(), 0.0) / sum;
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      const double probability = weights[key] / sum;
      const double d_score = probability * (d_weights[key] - mean) * scale;
      for (int64_t i = 0; i < size; ++i) {
        out(query, head + i) += probability * v(key, kv_head + i);
        d_v(key, kv_head + i) += probability * d_out(query, head + i);
        d_q(query, head + i) += d_score * k(key, kv_head + i);
        d_k(key, kv_head + i) += d_score * q(query, head + i);
      }
    }
  }

  Matrix q;
  Matrix k;
  Matrix v;
  Matrix d_out;
  int64_t size;
  Matrix out{q.rows, q.columns};
  Matrix d_q{q.rows, q.columns};
  Matrix d_k{k.rows, k.columns};
  Matrix d_v{k.rows, k.columns};
};

TEST_CASE("tiled attention keeps to samples and windows, forward and backward", "[kernels]") {
  const DType type = GENERATE(DType::f32, DType::bf16);
  const auto [heads, kv_heads, size] = GENERATE(table<int64_t, int64_t, int64_t>({{1, 1, 64}, {6, 2, 10}}));
  const int64_t window = GENERATE(0, 2, 64, 100, 300);
  CAPTURE(type, heads, size, window);
  const std::vector<int32_t> starts{0, 1, 65, 130, 137, 750};
  const int64_t tokens = starts.back();
  const int64_t wide = heads * size;
  const int64_t narrow = kv_heads * size;
  Workbench bench;
  const op::Attention forward{bench.random(type, tokens, wide, 2),
                              bench.random(type, tokens, narrow),
                              bench.random(type, tokens, narrow),
                              bench.unwritten(type, tokens, wide),
                              bench.unwritten(DType::f32, heads, tokens),
                              bench.indices(starts),
                              size,
                              window};
  const op::AttentionBackward back{forward,
                                   bench.random(type, tokens, wide),
                                   bench.unwritten(type, tokens, wide),
                                   bench.unwritten(type, tokens, narrow),
                                   bench.unwritten(type, tokens, narrow),
                                   bench.unwritten(DType::f32, tokens, wide),
                                   bench.unwritten(DType::f32, heads, tokens)};
  bench.run(forward);
  bench.run(back);
  const PlainAttention want(bench, back, starts);
  CHECK(bench.error(forward.out, want.out) < tolerance(type));
  CHECK(bench.error(back.d_q, want.d_q) < tolerance(type));
  CHECK(bench.error(back.d_k, want.d_k) < tolerance(type));
  CHECK(bench.error(back.d_v, want.d_v) < tolerance(type));
}

}  // namespace
}  // namespace zrun::test
