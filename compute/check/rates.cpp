#include "compute/check/rates.h"

#include "compute/check/full_size.h"
#include "core/stopwatch.h"

namespace zrun::check {
namespace {

struct Workload {
  AttentionShape attention;
  int64_t hidden_size;
  int64_t intermediate_size;
  int64_t loss_rows;
  int64_t vocabulary;
  int64_t parameters;
  double seconds;  // For each rate.

  int64_t tokens() const { return attention.samples * attention.sample_tokens; }
};

Workload workload_of(Scale scale) {
  switch (scale) {
    case Scale::gpu: return {{8, 1024, 12, 2, 128}, 1536, 8960, 1024, 151'936, 46'797'824, 0.1};
    case Scale::cpu: return {{2, 512, 9, 3, 64}, 576, 1536, 128, 49'152, 3'540'096, 0.06};
    case Scale::tiny: break;
  }
  return {{1, 4, 1, 1, 64}, 16, 32, 2, 64, 256, 0};
}

double time_matmul(Bench& bench, DType type, int64_t rows, int64_t columns, int64_t depth,
                   Transpose transpose, double seconds) {
  bench.clear();
  const op::Matmul matmul{
      .a = transpose == Transpose::a ? bench.normal(type, depth, rows) : bench.normal(type, rows, depth),
      .b =
          transpose == Transpose::b ? bench.normal(type, columns, depth) : bench.normal(type, depth, columns),
      .out = bench.allocate(transpose == Transpose::a ? DType::f32 : type, rows, columns),
      .transpose = transpose};
  return static_cast<double>(2 * rows * columns * depth) * runs_per_second(bench, {matmul}, seconds);
}

// Times an operation, and adds its rate to the results. `work` is the FLOPs or the bytes of one run.
using Measure = std::function<void(const char* name, const Operation& operation, int64_t work)>;

// Only the scores under the causal mask count: two matmuls forward and five backward.
void measure_attention(Bench& bench, DType type, const AttentionShape& shape, const Measure& measure) {
  bench.clear();
  const op::AttentionBackward back = random_attention(bench, type, shape);
  const int64_t product_flops = back.d_q.elements() * (shape.sample_tokens + 1);
  measure("Attention", back.forward, 2 * product_flops);
  measure("AttentionBackward", back, 5 * product_flops);
}

void measure_layer_kernels(Bench& bench, DType type, const Workload& load, const Measure& measure) {
  bench.clear();
  const int64_t tokens = load.tokens();
  const op::RmsNorm norm{
      bench.normal(type, tokens, load.hidden_size), bench.normal(type, 1, load.hidden_size),
      bench.allocate(type, tokens, load.hidden_size), bench.allocate(DType::f32, 1, tokens), 1e-6F};
  measure("RmsNorm", norm, 2 * norm.x.bytes());
  const op::RmsNormBackward back{norm.x,           norm.weight,
                                 norm.inverse_rms, bench.normal(type, tokens, load.hidden_size),
                                 norm.out,         bench.allocate(DType::f32, 1, load.hidden_size)};
  measure("RmsNormBackward", back, 3 * norm.x.bytes());

  // A true rotation, so that values keep their size however often it is applied.
  const AttentionShape& shape = load.attention;
  std::vector<float> angles(shape.sample_tokens * shape.head_size);
  for (int64_t i = 0; i < std::ssize(angles); ++i) {
    angles[i] = i % shape.head_size < shape.head_size / 2 ? 0.6F : 0.8F;
  }
  const op::Rope rope{bench.normal(type, tokens, shape.heads * shape.head_size),
                      bench.indices(bench.random_indices(tokens, shape.sample_tokens)),
                      bench.filled(DType::f32, shape.sample_tokens, shape.head_size, angles),
                      shape.head_size};
  measure("Rope", rope, 2 * rope.x.bytes());

  const op::SwiGlu activate{bench.normal(type, tokens, load.intermediate_size),
                            bench.normal(type, tokens, load.intermediate_size),
                            bench.allocate(type, tokens, load.intermediate_size)};
  measure("SwiGlu", activate, 3 * activate.out.bytes());
  // This runs in place, so its inputs soon stop being random, but its work does not depend on their values.
  measure("SwiGluBackward", op::SwiGluBackward{activate.gate, activate.up, activate.out},
          6 * activate.out.bytes());

  // Random fp32 values serve as random codes, and as finite scales.
  const int64_t weights = load.hidden_size * load.intermediate_size;
  const Tensor bits =
      bench.normal(DType::f32, 1, stored_bytes(DType::nf4, weights) / element_bytes(DType::f32));
  const op::Dequantize unpack{Tensor::vector(bits.data, DType::nf4, weights),
                              bench.allocate(type, 1, weights)};
  measure("Dequantize", unpack, unpack.in.bytes() + unpack.out.bytes());
}

void measure_step_kernels(Bench& bench, DType type, const Workload& load, const Measure& measure) {
  bench.clear();
  const Tensor logits = bench.normal(type, load.loss_rows, load.vocabulary);
  const op::CrossEntropy loss{logits, bench.indices(bench.random_indices(load.loss_rows, load.vocabulary)),
                              bench.allocate(DType::f32, 1, load.loss_rows), logits};
  measure("CrossEntropy", loss, loss.logits.bytes() + loss.d_logits.bytes());

  bench.clear();
  const op::Fold fold{bench.normal(DType::f32, 1, load.parameters),
                      bench.normal(DType::f32, 1, load.parameters), true};
  measure("Fold", fold, 3 * fold.sum.bytes());
  const op::AdamW update{.gradient = fold.pieces,
                         .weights = bench.normal(type, 1, load.parameters),
                         .exp_avg = bench.normal(type, 1, load.parameters),
                         .exp_avg_sq = bench.allocate(type, 1, load.parameters),
                         .coefficients = {1, 0.9F, 0.1F, 0.999F, 0.001F, 1e-8F, 1, 1e-4F, 1}};
  bench.run(op::Zero{update.exp_avg_sq});
  measure("AdamW", update, update.gradient.bytes() + (6 * update.weights.bytes()));
}

}  // namespace

double runs_per_second(Bench& bench, const std::vector<Operation>& operations, double seconds) {
  constexpr double most_runs = 2000;
  const auto time = [&](int runs) {
    bench.stream().synchronize();
    const Stopwatch watch;
    for (int run = 0; run < runs; ++run) {
      for (const Operation& operation : operations) bench.run(operation);
    }
    bench.stream().synchronize();
    return std::max(watch.seconds(), 1e-9);
  };
  // The first run loads code and makes plans; the second says how many runs fill the time.
  time(1);
  const double once = time(1);
  const auto runs = static_cast<int>(std::min(seconds / once, most_runs));
  return runs > 1 ? runs / time(runs) : 1 / once;
}

double matmul_flops(Device& device, DType type, int64_t rows, int64_t columns, int64_t depth,
                    Transpose transpose, double seconds) {
  Bench bench(device);
  return time_matmul(bench, type, rows, columns, depth, transpose, seconds);
}

std::vector<Rate> measure_rates(Device& device, DType type, Scale scale) {
  const Workload load = workload_of(scale);
  const int64_t tokens = load.tokens();
  Bench bench(device);
  std::vector<Rate> rates;
  const auto add_matmul = [&](const char* pass, int64_t rows, int64_t columns, int64_t depth,
                              Transpose transpose) {
    rates.push_back({fmt::format("Matmul, {}, {} x {} x {}", pass, rows, columns, depth),
                     time_matmul(bench, type, rows, columns, depth, transpose, load.seconds)});
  };
  add_matmul("forward", tokens, load.intermediate_size, load.hidden_size, Transpose::b);
  add_matmul("input gradient", tokens, load.hidden_size, load.intermediate_size, Transpose::neither);
  add_matmul("weight gradient", load.intermediate_size, load.hidden_size, tokens, Transpose::a);
  const auto measure_in = [&](RateUnit unit) -> Measure {
    return [&, unit](const char* name, const Operation& operation, int64_t work) {
      rates.push_back(
          {name, static_cast<double>(work) * runs_per_second(bench, {operation}, load.seconds), unit});
    };
  };
  measure_attention(bench, type, load.attention, measure_in(RateUnit::flops));
  measure_layer_kernels(bench, type, load, measure_in(RateUnit::bytes));
  measure_step_kernels(bench, type, load, measure_in(RateUnit::bytes));
  return rates;
}

}  // namespace zrun::check
