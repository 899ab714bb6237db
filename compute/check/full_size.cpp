#include "compute/check/full_size.h"

#include <numeric>

namespace zrun::check {
namespace {

// Five times the worst row's error from bf16 rounding. One wrong tile in a row gives a far larger error.
constexpr double row_tolerance = 2e-2;

double row_squares(const Matrix& matrix, int64_t row) {
  const std::span values = std::span(matrix.values).subspan(row * matrix.columns, matrix.columns);
  return std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
}

// A row's error counts against its own norm, or against the typical row's if that is larger.
std::string wrong_row(const std::string& subject, Matrix got, const Matrix& want) {
  std::ranges::transform(got.values, want.values, got.values.begin(), std::minus{});
  double typical = 0;
  for (int64_t row = 0; row < want.rows; ++row) typical += row_squares(want, row);
  typical /= static_cast<double>(want.rows);
  for (int64_t row = 0; row < want.rows; ++row) {
    const double error = std::sqrt(row_squares(got, row) / std::max(row_squares(want, row), typical));
    if (error <= row_tolerance) continue;  // NaN fails.
    return fmt::format("{}: row {} is off by {:.2g}, and {:.2g} is allowed", subject, row, error,
                       row_tolerance);
  }
  return {};
}

// Freivalds' check: out p = alpha a (b p) + bias p + addend p, for a few random vectors p. It covers every
// element of `out` at a small part of the cost of computing them again.
std::string matmul_mismatch(const std::string& subject, const op::Matmul& op, Bench& tested,
                            Bench& reference) {
  constexpr int64_t probe_count = 8;
  const bool transposes_a = op.transpose == Transpose::a;
  const auto vectors = [&](int64_t rows) { return reference.allocate(DType::f32, rows, probe_count); };
  const Tensor probes = reference.normal(DType::f32, op.out.columns, probe_count);
  const Tensor inner = vectors(transposes_a ? op.a.rows : op.a.columns);
  const Tensor want = vectors(op.out.rows);
  const Tensor got = vectors(op.out.rows);

  tested.stream().synchronize();
  reference.run(op::Zero{want});
  const Tensor bias_in_each_row{op.bias.data, op.bias.type, op.out.rows, op.out.columns, 0};
  for (const Tensor& term : {op.addend, bias_in_each_row}) {
    if (term) reference.run(op::Matmul{term, probes, want, Transpose::neither, want});
  }
  reference.run(
      op::Matmul{op.b, probes, inner, op.transpose == Transpose::b ? Transpose::a : Transpose::neither});
  reference.run(
      op::Matmul{op.a, inner, want, transposes_a ? Transpose::a : Transpose::neither, want, op.alpha});
  const Matrix wanted = reference.read(want);

  tested.run(op);
  tested.stream().synchronize();
  reference.run(op::Matmul{op.out, probes, got});
  return wrong_row(subject, reference.read(got), wanted);
}

// The library chooses its algorithm by strides and alignment too.
Tensor random_columns(Bench& bench, DType type, int64_t rows, int64_t columns, int64_t stride,
                      float deviation = 1) {
  const int64_t all = std::max(columns, stride);
  return bench.normal(type, rows, all, deviation).block({0, rows}, {all - columns, all});
}

bool accumulates_exactly_at(int64_t tokens, const LinearShape& shape, Bench& tested) {
  const Tensor d_out = random_columns(tested, shape.type, tokens, shape.out_features, shape.out_stride);
  const Tensor x = random_columns(tested, shape.type, tokens, shape.in_features, shape.in_stride);
  const Tensor sum =
      tested.normal(DType::f32, shape.out_features, shape.in_features, std::sqrt(static_cast<float>(tokens)));
  const Tensor want = tested.allocate(DType::f32, sum.rows, sum.columns);
  const Tensor row_errors = tested.allocate(DType::f32, 1, sum.rows);
  tested.run(op::Matmul{d_out, x, want, Transpose::a});
  tested.run(op::Scale{want, want, 1, sum});
  tested.run(op::Matmul{d_out, x, sum, Transpose::a, sum});
  // The difference of two floats is zero only if they are equal.
  tested.run(op::Scale{want, want, -1, sum});
  tested.run(op::SumRowSquares{want, row_errors});
  const bool equal = std::ranges::count(tested.read(row_errors).values, 0.0) == sum.rows;
  tested.clear();
  return equal;
}

}  // namespace

op::AttentionBackward random_attention(Bench& bench, DType type, const AttentionShape& shape) {
  const int64_t tokens = shape.samples * shape.sample_tokens;
  const int64_t wide = shape.heads * shape.head_size;
  const int64_t narrow = shape.kv_heads * shape.head_size;
  std::vector<int32_t> starts(shape.samples + 1);
  for (int64_t i = 0; i <= shape.samples; ++i) starts[i] = static_cast<int32_t>(i * shape.sample_tokens);
  return {.forward = {.q = bench.normal(type, tokens, wide),
                      .k = bench.normal(type, tokens, narrow),
                      .v = bench.normal(type, tokens, narrow),
                      .out = bench.allocate(type, tokens, wide),
                      .logsumexp = bench.allocate(DType::f32, shape.heads, tokens),
                      .sample_starts = bench.indices(starts),
                      .head_size = shape.head_size,
                      .scale = default_attention_scale(shape.head_size)},
          .d_out = bench.normal(type, tokens, wide),
          .d_q = bench.allocate(type, tokens, wide),
          .d_k = bench.allocate(type, tokens, narrow),
          .d_v = bench.allocate(type, tokens, narrow),
          .d_q_sums = bench.allocate(DType::f32, tokens, wide),
          .row_dots = bench.allocate(DType::f32, shape.heads, tokens)};
}

std::string linear_mismatch(const LinearShape& shape, Bench& tested, Bench& reference) {
  const int64_t in = shape.in_features;
  const int64_t out = shape.out_features;
  const auto like_input = [&](float deviation) {
    return random_columns(tested, shape.type, shape.tokens, in, shape.in_stride, deviation);
  };
  const auto like_output = [&](DType type, float deviation) {
    return random_columns(tested, type, shape.tokens, out, shape.out_stride, deviation);
  };
  const auto size_of_sum = [](int64_t terms) { return std::sqrt(static_cast<float>(terms)); };
  const auto mismatch = [&](const char* pass, const op::Matmul& op) {
    std::string found = matmul_mismatch(fmt::format("{} of {} tokens and a weight of {} x {}", pass,
                                                    shape.tokens, shape.out_features, shape.in_features),
                                        op, tested, reference);
    reference.clear();
    tested.clear();
    return found;
  };
  // A bias or an addend is as large as the product, so that an error in either one shows.
  const Tensor y = like_output(shape.out_type, size_of_sum(in));
  std::string found =
      mismatch("forward pass",
               {like_input(1), tested.normal(shape.type, out, in), y, Transpose::b, shape.adds ? y : Tensor{},
                shape.alpha, shape.has_bias ? tested.normal(shape.type, 1, out, size_of_sum(in)) : Tensor{}});
  if (!found.empty()) return found;
  const Tensor d_x = like_input(size_of_sum(out));
  found = mismatch("input gradient", {like_output(shape.type, 1), tested.normal(shape.type, out, in), d_x,
                                      Transpose::neither, shape.adds ? d_x : Tensor{}, shape.alpha});
  if (!found.empty() || !shape.trained) return found;
  const Tensor sum = tested.normal(DType::f32, out, in, size_of_sum(shape.tokens));
  return mismatch("weight gradient", {like_output(shape.type, 1), like_input(1), sum, Transpose::a, sum});
}

// Micro-batches are not padded, and the library may pick another algorithm for a short one.
bool accumulates_exactly(const LinearShape& shape, Bench& tested) {
  return std::ranges::all_of(std::array{shape.tokens, (shape.tokens / 3) | 1, (shape.tokens / 17) | 1},
                             [&](int64_t tokens) { return accumulates_exactly_at(tokens, shape, tested); });
}

std::string attention_mismatch(const AttentionShape& shape, Bench& tested, Bench& reference) {
  // Cleared benches draw the same numbers.
  const auto run_on = [&](Bench& bench) {
    bench.clear();
    const op::AttentionBackward back = random_attention(bench, DType::bf16, shape);
    bench.run(back.forward);
    bench.run(back);
    return std::array{back.forward.out, back.d_q, back.d_k, back.d_v};
  };
  constexpr std::array names{"out", "d_q", "d_k", "d_v"};
  const std::array got = run_on(tested);
  const std::array want = run_on(reference);
  std::string found;
  for (size_t i = 0; i < names.size() && found.empty(); ++i) {
    found =
        wrong_row(fmt::format("{} of {} x {} tokens, {} heads on {} of size {}", names.at(i), shape.samples,
                              shape.sample_tokens, shape.heads, shape.kv_heads, shape.head_size),
                  tested.read(got.at(i)), reference.read(want.at(i)));
  }
  tested.clear();
  reference.clear();
  return found;
}

}  // namespace zrun::check
