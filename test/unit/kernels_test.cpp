// Each operation against a plain loop in double precision, at sizes that fill no vector or tile evenly.

#include "test/support/checks.h"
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

op::Matmul random_product(Workbench& bench, DType type, DType out_type, std::array<int64_t, 3> sizes,
                          Transpose transpose) {
  const auto [rows, columns, depth] = sizes;
  return {.a = transpose == Transpose::a ? bench.random(type, depth, rows) : bench.random(type, rows, depth),
          .b = transpose == Transpose::b ? bench.random(type, columns, depth)
                                         : bench.random(type, depth, columns),
          .out = bench.unwritten(out_type, rows, columns),
          .transpose = transpose};
}

TEST_CASE("matrix products", "[kernels]") {
  const auto [type, out_type, path] =
      GENERATE(table<DType, DType, Bf16Matmul>({{DType::f32, DType::f32, Bf16Matmul::fastest},
                                                {DType::bf16, DType::bf16, Bf16Matmul::fastest},
                                                {DType::bf16, DType::f32, Bf16Matmul::fastest},
                                                {DType::bf16, DType::bf16, Bf16Matmul::widened},
                                                {DType::bf16, DType::f32, Bf16Matmul::widened}}));
  const auto sizes = GENERATE(values<std::array<int64_t, 3>>({{1, 1, 1},
                                                              {1, 70, 33},
                                                              {37, 1, 5},
                                                              {9, 11, 1},
                                                              {23, 101, 799},
                                                              {515, 701, 7},
                                                              {1, 70001, 3},
                                                              {256, 256, 513}}));
  const Transpose transpose = GENERATE(Transpose::neither, Transpose::a, Transpose::b);
  CAPTURE(type, out_type, path, sizes, transpose);
  Workbench bench(2, path);
  op::Matmul product = random_product(bench, type, out_type, sizes, transpose);
  const Matrix a = bench.read(product.a);
  const Matrix b = bench.read(product.b);
  Matrix want = tabulate(sizes[0], sizes[1], [&](int64_t i, int64_t j) {
    return sum_over(sizes[2], [&](int64_t k) {
      return (transpose == Transpose::a ? a(k, i) : a(i, k)) *
             (transpose == Transpose::b ? b(j, k) : b(k, j));
    });
  });
  bench.run(product);
  CHECK(bench.error(product.out, want) < tolerance(out_type));

  product.addend = product.out;
  bench.run(product);
  for (double& value : want.values) value *= 2;
  CHECK(bench.error(product.out, want) < tolerance(out_type));
}

TEST_CASE("a large product has the same bits on any number of threads", "[kernels]") {
  const DType type = GENERATE(DType::f32, DType::bf16);
  const Transpose transpose = GENERATE(Transpose::neither, Transpose::a, Transpose::b);
  const auto multiply = [&](int threads) {
    Workbench bench(threads);
    const op::Matmul product = random_product(bench, type, DType::f32, {700, 900, 500}, transpose);
    bench.run(product);
    return bench.read(product.out).values;
  };
  const std::vector<double> alone = multiply(1);
  CHECK((multiply(2) == alone));
  CHECK((multiply(5) == alone));
}

TEST_CASE("RMSNorm and its gradients", "[kernels]") {
  const DType type = GENERATE(DType::f32, DType::bf16);
  const int64_t width = GENERATE(3, 48, 601);
  const int64_t rows = 131;
  CAPTURE(type, width);
  Workbench bench;
  const op::RmsNorm norm{bench.random(type, rows, width),
                         bench.random(type, 1, width),
                         bench.unwritten(type, rows, width),
                         bench.unwritten(DType::f32, 1, rows),
                         0.01F,
                         bench.random(type, rows, width)};
  const Tensor in_place = bench.random(type, rows, width);
  const op::RmsNormBackward back{norm.x,   norm.weight, norm.inverse_rms,
                                 in_place, in_place,    bench.unwritten(DType::f32, 1, width)};
  const Matrix x = bench.read(norm.x);
  const Matrix weight = bench.read(norm.weight);
  const Matrix addend = bench.read(norm.addend);
  const Matrix d_out = bench.read(in_place);
  const auto mean = [&](const auto& term) { return sum_over(width, term) / static_cast<double>(width); };
  const Matrix scale = tabulate(rows, 1, [&](int64_t i, int64_t) {
    return 1 / std::sqrt(mean([&](int64_t j) { return x(i, j) * x(i, j); }) + 0.01);
  });
  const Matrix overlap = tabulate(rows, 1, [&](int64_t i, int64_t) {
    return mean([&](int64_t j) { return d_out(i, j) * weight(0, j) * x(i, j); });
  });
  bench.run(norm);
  bench.run(back);
  CHECK(bench.error(norm.out, tabulate(rows, width, [&](int64_t i, int64_t j) {
                      return (x(i, j) * scale(i, 0) * weight(0, j)) + addend(i, j);
                    })) < tolerance(type));
  CHECK(bench.error(back.d_x, tabulate(rows, width, [&](int64_t i, int64_t j) {
                      return (scale(i, 0) * d_out(i, j) * weight(0, j)) -
                             (std::pow(scale(i, 0), 3) * x(i, j) * overlap(i, 0));
                    })) < tolerance(type));
  CHECK(bench.error(back.d_weight, tabulate(1, width, [&](int64_t, int64_t j) {
                      return sum_over(rows, [&](int64_t i) { return d_out(i, j) * x(i, j) * scale(i, 0); });
                    })) < tolerance(DType::f32));
}

TEST_CASE("SwiGLU and its gradients, far into both tails", "[kernels]") {
  const DType type = GENERATE(DType::f32, DType::bf16);
  const float deviation = GENERATE(1.0F, 200.0F);
  const int64_t rows = 700;
  const int64_t width = 71;
  Workbench bench;
  const op::SwiGlu forward{bench.random(type, rows, width, deviation), bench.random(type, rows, width),
                           bench.unwritten(type, rows, width)};
  const op::SwiGluBackward back{forward.gate, forward.up, bench.random(type, rows, width)};
  const Matrix gate = bench.read(forward.gate);
  const Matrix up = bench.read(forward.up);
  const Matrix d_out = bench.read(back.d_out);
  const auto silu = [](double x) { return x / (1 + std::exp(-x)); };
  const Matrix want =
      tabulate(rows, width, [&](int64_t i, int64_t j) { return silu(gate(i, j)) * up(i, j); });
  bench.run(forward);
  bench.run(back);
  CHECK(bench.error(forward.out, want) < tolerance(type));
  CHECK(bench.error(back.d_out, want) < tolerance(type));
  CHECK(bench.error(back.up, tabulate(rows, width, [&](int64_t i, int64_t j) {
                      return silu(gate(i, j)) * d_out(i, j);
                    })) < tolerance(type));
  CHECK(bench.error(back.gate, tabulate(rows, width, [&](int64_t i, int64_t j) {
                      return (silu(gate(i, j) + 1e-5) - silu(gate(i, j) - 1e-5)) / 2e-5 * up(i, j) *
                             d_out(i, j);
                    })) < tolerance(type));
}

TEST_CASE("rope, in both directions", "[kernels]") {
  const DType type = GENERATE(DType::f32, DType::bf16);
  const int64_t half = GENERATE(1, 12, 32);
  const bool inverse = GENERATE(false, true);
  Workbench bench;
  const std::vector<int32_t> positions = bench.random_indices(19, 7);
  const op::Rope rope{bench.random(type, 19, 6 * half), bench.indices(positions),
                      bench.random(DType::f32, 7, 2 * half), inverse};
  const Matrix x = bench.read(rope.x);
  const Matrix table = bench.read(rope.table);
  bench.run(rope);
  CHECK(bench.error(rope.x, tabulate(x.rows, x.columns, [&](int64_t i, int64_t j) {
                      const double partner = j / half % 2 == 0 ? -x(i, j + half) : x(i, j - half);
                      return (x(i, j) * table(positions[i], j % half)) +
                             ((inverse ? -partner : partner) * table(positions[i], half + (j % half)));
                    })) < tolerance(type));
}

TEST_CASE("cross-entropy and its gradient", "[kernels]") {
  const DType type = GENERATE(DType::f32, DType::bf16);
  const int64_t vocabulary = GENERATE(2, 101, 5003);
  const float deviation = GENERATE(1.0F, 60.0F);
  const int64_t rows = 29;
  Workbench bench;
  const std::vector<int32_t> targets = bench.random_indices(rows, vocabulary);
  const op::CrossEntropy loss{bench.random(DType::f32, rows, vocabulary, deviation), bench.indices(targets),
                              bench.unwritten(DType::f32, 1, rows), bench.unwritten(type, rows, vocabulary),
                              0.25F};
  const Matrix logits = bench.read(loss.logits);
  const Matrix sums = tabulate(rows, 1, [&](int64_t i, int64_t) {
    return sum_over(vocabulary, [&](int64_t j) { return std::exp(logits(i, j)); });
  });
  bench.run(loss);
  CHECK(bench.error(loss.losses, tabulate(1, rows, [&](int64_t, int64_t i) {
                      return std::log(sums(i, 0)) - logits(i, targets[i]);
                    })) < tolerance(DType::f32));
  CHECK(bench.error(loss.d_logits, tabulate(rows, vocabulary, [&](int64_t i, int64_t j) {
                      return 0.25 * ((std::exp(logits(i, j)) / sums(i, 0)) - (j == targets[i] ? 1 : 0));
                    })) < tolerance(type));
}

TEST_CASE("one NaN logit makes the loss NaN", "[kernels]") {
  Workbench bench;
  const std::vector<float> logits{1, 2, std::numeric_limits<float>::quiet_NaN(), 3};
  const Tensor losses = bench.constant(DType::f32, 1, 1, 0);
  bench.run(op::CrossEntropy{bench.filled(DType::f32, 1, 4, logits), bench.indices({0}), losses});
  CHECK(std::isnan(bench.read(losses)(0, 0)));
}

TEST_CASE("gathering, scattering, biases and sums", "[kernels]") {
  const DType type = GENERATE(DType::f32, DType::bf16);
  const int64_t rows = 150;
  const int64_t width = 301;
  Workbench bench;
  const std::vector<int32_t> indices = bench.random_indices(rows, 5);
  const Tensor table = bench.random(type, 5, width);
  const Tensor gathered = bench.unwritten(type, rows, width);
  const Tensor scattered = bench.unwritten(DType::f32, 5, width);
  const Tensor column_sums = bench.unwritten(DType::f32, 1, width);
  const Tensor row_squares = bench.unwritten(DType::f32, 1, 5);
  const Tensor total = bench.unwritten(DType::f32, 1, 1);
  bench.run(op::GatherRows{table, bench.indices(indices), gathered});
  bench.run(op::Zero{scattered});
  bench.run(op::ScatterAddRows{gathered, bench.indices(indices), scattered, 3});
  bench.run(op::SumColumns{gathered, column_sums});
  bench.run(op::AddBias{table.row_range({4, 5}), gathered});
  bench.run(op::SumRowSquares{table, row_squares});
  bench.run(op::Sum{row_squares, total});

  const Matrix values = bench.read(table);
  CHECK(bench.error(gathered, tabulate(rows, width, [&](int64_t i, int64_t j) {
                      return values(indices[i], j) + values(4, j);
                    })) < tolerance(type));
  CHECK(bench.error(scattered, tabulate(5, width, [&](int64_t i, int64_t j) {
                      return i == 3 ? 0 : values(i, j) * static_cast<double>(std::ranges::count(indices, i));
                    })) < tolerance(DType::f32));
  CHECK(bench.error(column_sums, tabulate(1, width, [&](int64_t, int64_t j) {
                      return sum_over(rows, [&](int64_t i) { return values(indices[i], j); });
                    })) < tolerance(DType::f32));
  CHECK_THAT(bench.read(total)(0, 0),
             WithinRel(sum_over(5 * width, [&](int64_t i) { return std::pow(values.values[i], 2); }), 1e-6));
}

TEST_CASE("the device and the host round to the same bf16", "[kernels]") {
  Workbench bench;
  const Tensor wide = bench.random(DType::f32, 1, 400'003);
  const Tensor narrow = bench.unwritten(DType::bf16, 1, wide.columns);
  bench.run(op::Convert{wide, narrow});
  Matrix want = bench.read(wide);
  for (double& value : want.values) value = widen(round_to_bf16(static_cast<float>(value)));
  CHECK(bench.error(narrow, want) == 0);
}

TEST_CASE("a fold adds strictly in order", "[kernels]") {
  Workbench bench;
  const op::Fold fold{bench.random(DType::f32, 5, 40001), bench.random(DType::f32, 1, 40001),
                      GENERATE(false, true), bench.random(DType::f32, 1, 40001), 2};
  const Matrix pieces = bench.read(fold.pieces);
  const Matrix own = bench.read(fold.own_piece);
  const Matrix before = bench.read(fold.sum);
  bench.run(fold);
  const Matrix want = tabulate(1, own.columns, [&](int64_t, int64_t j) {
    auto sum = static_cast<float>(fold.accumulate ? before(0, j) : 0);
    for (int64_t i = 0; i < pieces.rows; ++i) {
      sum += static_cast<float>(i == 2 ? own(0, j) : pieces(i, j));
    }
    return sum;
  });
  CHECK(bench.error(fold.sum, want) == 0);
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
  Workbench bench;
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
    Workbench bench;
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
  Workbench bench;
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
