#include "compute/check/rates.h"

#include "compute/check/full_size.h"
#include "core/stopwatch.h"

namespace zrun::check {
namespace {

// FLOP/s, counting only the scores under the causal mask: two matmuls forward and five backward.
struct AttentionFlops {
  double forward = 0;
  double backward = 0;
};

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

// Times operations on tensors that are filled on the device: zeros would draw less power, and run faster.
class OperationTimer {
 public:
  OperationTimer(Device& device, double seconds) : bench_(device), seconds_(seconds) {}

  Bench& bench() { return bench_; }

  Tensor random(DType type, int64_t rows, int64_t columns) { return bench_.normal(type, rows, columns); }

  // The first run loads code and makes plans; the second says how many runs fill the time.
  double runs_per_second(const Operation& operation) {
    constexpr double most_runs = 2000;
    time(operation, 1);
    const double once = time(operation, 1);
    const auto runs = static_cast<int>(std::min(seconds_ / once, most_runs));
    return runs > 1 ? runs / time(operation, runs) : 1 / once;
  }

 private:
  double time(const Operation& operation, int runs) {
    bench_.stream().synchronize();
    const Stopwatch watch;
    for (int run = 0; run < runs; ++run) bench_.run(operation);
    bench_.stream().synchronize();
    return std::max(watch.seconds(), 1e-9);
  }

  Bench bench_;
  double seconds_;
};

double time_matmul(OperationTimer& timer, DType type, int64_t rows, int64_t columns, int64_t depth,
                   Transpose transpose) {
  timer.bench().clear();
  const op::Matmul matmul{
      .a = transpose == Transpose::a ? timer.random(type, depth, rows) : timer.random(type, rows, depth),
      .b =
          transpose == Transpose::b ? timer.random(type, columns, depth) : timer.random(type, depth, columns),
      .out = timer.bench().allocate(transpose == Transpose::a ? DType::f32 : type, rows, columns),
      .transpose = transpose};
  return static_cast<double>(2 * rows * columns * depth) * timer.runs_per_second(matmul);
}

AttentionFlops time_attention(OperationTimer& timer, DType type, const AttentionShape& shape) {
  timer.bench().clear();
  const op::AttentionBackward back = random_attention(timer.bench(), type, shape);
  const auto product_flops = static_cast<double>(back.d_q.elements() * (shape.sample_tokens + 1));
  return {2 * product_flops * timer.runs_per_second(back.forward),
          5 * product_flops * timer.runs_per_second(back)};
}

Rate bandwidth(OperationTimer& timer, const char* name, const Operation& operation, int64_t bytes) {
  return {name, static_cast<double>(bytes) * timer.runs_per_second(operation), RateUnit::bytes};
}

void add_layer_bandwidths(OperationTimer& timer, DType type, const Workload& load, std::vector<Rate>& rates) {
  Bench& bench = timer.bench();
  bench.clear();
  const int64_t tokens = load.tokens();
  const op::RmsNorm norm{
      timer.random(type, tokens, load.hidden_size), timer.random(type, 1, load.hidden_size),
      bench.allocate(type, tokens, load.hidden_size), bench.allocate(DType::f32, 1, tokens), 1e-6F};
  rates.push_back(bandwidth(timer, "RmsNorm", norm, 2 * norm.x.bytes()));
  const op::RmsNormBackward back{norm.x,           norm.weight,
                                 norm.inverse_rms, timer.random(type, tokens, load.hidden_size),
                                 norm.out,         bench.allocate(DType::f32, 1, load.hidden_size)};
  rates.push_back(bandwidth(timer, "RmsNormBackward", back, 3 * norm.x.bytes()));

  // A true rotation, so that values keep their size however often it is applied.
  const AttentionShape& shape = load.attention;
  std::vector<float> angles(shape.sample_tokens * shape.head_size);
  for (int64_t i = 0; i < std::ssize(angles); ++i) {
    angles[i] = i % shape.head_size < shape.head_size / 2 ? 0.6F : 0.8F;
  }
  const op::Rope rope{timer.random(type, tokens, shape.heads * shape.head_size),
                      bench.indices(bench.random_indices(tokens, shape.sample_tokens)),
                      bench.filled(DType::f32, shape.sample_tokens, shape.head_size, angles),
                      shape.head_size};
  rates.push_back(bandwidth(timer, "Rope", rope, 2 * rope.x.bytes()));

  const op::SwiGlu activate{timer.random(type, tokens, load.intermediate_size),
                            timer.random(type, tokens, load.intermediate_size),
                            bench.allocate(type, tokens, load.intermediate_size)};
  rates.push_back(bandwidth(timer, "SwiGlu", activate, 3 * activate.out.bytes()));
  // This runs in place, so its inputs soon stop being random, but its work does not depend on their values.
  rates.push_back(bandwidth(timer, "SwiGluBackward",
                            op::SwiGluBackward{activate.gate, activate.up, activate.out},
                            6 * activate.out.bytes()));

  // Random fp32 values serve as random codes, and as finite scales.
  const int64_t weights = load.hidden_size * load.intermediate_size;
  const Tensor bits =
      timer.random(DType::f32, 1, stored_bytes(DType::nf4, weights) / element_bytes(DType::f32));
  const op::Dequantize unpack{Tensor::vector(bits.data, DType::nf4, weights),
                              bench.allocate(type, 1, weights)};
  rates.push_back(bandwidth(timer, "Dequantize", unpack, unpack.in.bytes() + unpack.out.bytes()));
}

void add_step_bandwidths(OperationTimer& timer, DType type, const Workload& load, std::vector<Rate>& rates) {
  Bench& bench = timer.bench();
  bench.clear();
  const op::CrossEntropy loss{timer.random(DType::f32, load.loss_rows, load.vocabulary),
                              bench.indices(bench.random_indices(load.loss_rows, load.vocabulary)),
                              bench.allocate(DType::f32, 1, load.loss_rows),
                              bench.allocate(type, load.loss_rows, load.vocabulary)};
  rates.push_back(bandwidth(timer, "CrossEntropy", loss, loss.logits.bytes() + loss.d_logits.bytes()));

  bench.clear();
  const op::Fold fold{timer.random(DType::f32, 1, load.parameters),
                      timer.random(DType::f32, 1, load.parameters), true};
  rates.push_back(bandwidth(timer, "Fold", fold, 3 * fold.sum.bytes()));
  const op::AdamW update{.gradient = fold.pieces,
                         .weights = timer.random(type, 1, load.parameters),
                         .exp_avg = timer.random(type, 1, load.parameters),
                         .exp_avg_sq = bench.allocate(type, 1, load.parameters),
                         .coefficients = {1, 0.9F, 0.1F, 0.999F, 0.001F, 1e-8F, 1, 1e-4F, 1}};
  bench.run(op::Zero{update.exp_avg_sq});
  rates.push_back(bandwidth(timer, "AdamW", update, update.gradient.bytes() + (6 * update.weights.bytes())));
}

}  // namespace

double matmul_flops(Device& device, DType type, int64_t rows, int64_t columns, int64_t depth,
                    Transpose transpose, double seconds) {
  OperationTimer timer(device, seconds);
  return time_matmul(timer, type, rows, columns, depth, transpose);
}

std::vector<Rate> measure_rates(Device& device, DType type, Scale scale) {
  const Workload load = workload_of(scale);
  const int64_t tokens = load.tokens();
  OperationTimer timer(device, load.seconds);
  std::vector<Rate> rates;
  const auto add_matmul = [&](const char* pass, int64_t rows, int64_t columns, int64_t depth,
                              Transpose transpose) {
    rates.push_back({fmt::format("Matmul, {}, {} x {} x {}", pass, rows, columns, depth),
                     time_matmul(timer, type, rows, columns, depth, transpose)});
  };
  add_matmul("forward", tokens, load.intermediate_size, load.hidden_size, Transpose::b);
  add_matmul("input gradient", tokens, load.hidden_size, load.intermediate_size, Transpose::neither);
  add_matmul("weight gradient", load.intermediate_size, load.hidden_size, tokens, Transpose::a);
  const AttentionFlops attention = time_attention(timer, type, load.attention);
  rates.push_back({"Attention", attention.forward});
  rates.push_back({"AttentionBackward", attention.backward});
  add_layer_bandwidths(timer, type, load, rates);
  add_step_bandwidths(timer, type, load, rates);
  return rates;
}

}  // namespace zrun::check
