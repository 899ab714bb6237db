// Properties of operations that no comparison with the plain device shows.

#include "test/support/checks.h"
#include "test/support/tested_device.h"
#include "test/support/workbench.h"

namespace zrun::test {
namespace {

template <class Element>
Matrix tabulate(int64_t rows, int64_t columns, const Element& element) {
  Matrix matrix(rows, columns);
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) matrix(i, j) = element(i, j);
  }
  return matrix;
}

template <class Term>
double sum_over(int64_t count, const Term& term) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += term(i);
  return sum;
}

TEST_CASE("a large matmul has the same bits on any number of threads", "[kernels]") {
  if (testing_cuda()) return;
  const DType type = GENERATE(DType::f32, DType::bf16);
  const Transpose transpose = GENERATE(Transpose::neither, Transpose::a, Transpose::b);
  const auto multiply = [&](int threads) {
    Workbench bench(threads);
    const op::Matmul matmul{
        .a = transpose == Transpose::a ? bench.random(type, 500, 700) : bench.random(type, 700, 500),
        .b = transpose == Transpose::b ? bench.random(type, 900, 500) : bench.random(type, 500, 900),
        .out = bench.unwritten(DType::f32, 700, 900),
        .transpose = transpose};
    bench.run(matmul);
    return bench.read(matmul.out).values;
  };
  const std::vector<double> alone = multiply(1);
  CHECK((multiply(2) == alone));
  CHECK((multiply(5) == alone));
}

TEST_CASE("SwiGLU's gradient is its numerical derivative, far into both tails", "[kernels]") {
  const DType type = GENERATE(DType::f32, DType::bf16);
  const float deviation = GENERATE(1.0F, 200.0F);
  const int64_t rows = 700;
  const int64_t width = 71;
  Workbench bench(make_tested_device());
  const op::SwiGluBackward back{bench.random(type, rows, width, deviation), bench.random(type, rows, width),
                                bench.random(type, rows, width)};
  const Matrix gate = bench.read(back.gate);
  const Matrix up = bench.read(back.up);
  const Matrix d_out = bench.read(back.d_out);
  const auto silu = [](double x) { return x / (1 + std::exp(-x)); };
  bench.run(back);
  CHECK(bench.error(back.gate, tabulate(rows, width, [&](int64_t i, int64_t j) {
                      return (silu(gate(i, j) + 1e-5) - silu(gate(i, j) - 1e-5)) / 2e-5 * up(i, j) *
                             d_out(i, j);
                    })) < tolerance(type));
}

TEST_CASE("one NaN logit makes the loss NaN", "[kernels]") {
  Workbench bench(make_tested_device());
  const std::vector<float> logits{1, 2, std::numeric_limits<float>::quiet_NaN(), 3};
  const Tensor losses = bench.constant(DType::f32, 1, 1, 0);
  bench.run(op::CrossEntropy{bench.filled(DType::f32, 1, 4, logits), bench.indices({0}), losses});
  CHECK(std::isnan(bench.read(losses)(0, 0)));
}

TEST_CASE("narrowing keeps NaN and infinity, and rounds the largest float up", "[kernels]") {
  using Limits = std::numeric_limits<float>;
  Workbench bench(make_tested_device());
  // A carry would turn this NaN into zero.
  const std::vector<float> values{std::bit_cast<float>(0x7fffffffU), -Limits::infinity(), Limits::max()};
  const Tensor narrow = bench.constant(DType::bf16, 1, 3, 0);
  bench.run(op::Convert{bench.filled(DType::f32, 1, 3, values), narrow});
  const Matrix got = bench.read(narrow);
  CHECK(std::isnan(got(0, 0)));
  CHECK(got(0, 1) == -Limits::infinity());
  CHECK(got(0, 2) == Limits::infinity());
}

op::AdamW small_update(Workbench& bench, int64_t size) {
  return {.gradient = bench.constant(DType::f32, 1, size, 1),
          .weights = bench.constant(DType::bf16, 1, size, 1),
          .exp_avg = bench.constant(DType::bf16, 1, size, 0),
          .exp_avg_sq = bench.constant(DType::bf16, 1, size, 0),
          .coefficients = {1, 0.9F, 0.1F, 0.999F, 0.001F, 1e-8F, 1, 1e-4F, 1 / std::sqrt(0.001F)},
          .random_key = 0x1234567890abcdef};
}

TEST_CASE("stochastic rounding keeps an update that is far below one bf16 step, on average", "[kernels]") {
  Workbench bench(make_tested_device());
  const op::AdamW update = small_update(bench, 4'000'003);
  bench.run(update);
  const auto mean = [&](const Tensor& tensor) {
    const std::vector<double> values = bench.read(tensor).values;
    return std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
  };
  CHECK_THAT(1 - mean(update.weights), WithinRel(1e-5, 0.05));
  CHECK_THAT(mean(update.exp_avg), WithinRel(0.1, 2e-5));
  CHECK_THAT(mean(update.exp_avg_sq), WithinRel(0.001, 2e-5));
}

TEST_CASE("updates and random weights do not depend on where a tensor is cut", "[kernels]") {
  const int64_t size = 100'003;
  const auto compute = [&](int64_t piece) {
    Workbench bench(make_tested_device());
    op::AdamW update = small_update(bench, size);
    for_each_chunk({0, size}, piece, [&](Range part) {
      bench.run(op::RandomNormal{update.gradient.slice(part), 1, 7, part.begin});
      bench.run(op::AdamW{update.gradient.slice(part),
                          update.weights.slice(part),
                          {},
                          update.exp_avg.slice(part),
                          update.exp_avg_sq.slice(part),
                          update.coefficients,
                          update.random_key,
                          part.begin});
    });
    return std::array{bench.read(update.weights).values, bench.read(update.exp_avg).values,
                      bench.read(update.exp_avg_sq).values};
  };
  CHECK((compute(size) == compute(777)));
}

TEST_CASE("random weights are normal and uncorrelated", "[kernels]") {
  const int64_t size = 1'000'000;
  Workbench bench(make_tested_device());
  const Tensor out = bench.unwritten(DType::f32, 1, size);
  bench.run(op::RandomNormal{out, 2, random_key(42, RandomPurpose::initial_weights, 0, "name")});
  const std::vector<double> x = bench.read(out).values;
  const auto mean = [&](const auto& term) { return sum_over(size, term) / size; };
  CHECK_THAT(mean([&](int64_t i) { return x[i]; }), WithinAbs(0, 0.01));
  CHECK_THAT(mean([&](int64_t i) { return std::pow(x[i], 2); }), WithinRel(4, 0.01));
  CHECK_THAT(mean([&](int64_t i) { return std::pow(x[i], 4); }), WithinRel(3 * 16, 0.02));
  CHECK_THAT(mean([&](int64_t i) { return x[i] * x[(i + 1) % size]; }), WithinAbs(0, 0.02));
}

}  // namespace
}  // namespace zrun::test
