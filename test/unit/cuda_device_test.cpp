// What the CUDA back end does beside arithmetic, on the emulated GPU.

#include <zrun/optimizer.h>

#include <atomic>
#include <future>
#include <random>

#include "comm/communicator.h"
#include "compute/cuda/gpu.h"
#include "compute/cuda/native.h"
#include "model/hf_config.h"
#include "runtime/session/hardware/kernel_check.h"
#include "runtime/session/state_transfer.h"
#include "test/gpu_doubles/cublaslt.h"
#include "test/gpu_doubles/machine.h"
#include "test/support/checks.h"
#include "test/support/replica.h"
#include "test/support/setting.h"
#include "test/support/workbench.h"

namespace zrun::test {
namespace {

using namespace std::chrono_literals;

TEST_CASE("uploads arrive whole, also when they lap the staging ring", "[cuda_device]") {
  const Setting order("EMULATED_ORDER", GENERATE("newest", "oldest", "first-stream", "last-stream", "1"));
  Workbench bench(make_cuda_device());
  std::vector<std::pair<Tensor, std::vector<int32_t>>> sent;
  for (const int64_t count : {1, 300'001, 7, 2'500'003, 262'144, 1, 262'143, 900'000}) {
    std::vector<int32_t> values(count);
    std::iota(values.begin(), values.end(), static_cast<int32_t>(sent.size() << 24));
    sent.emplace_back(bench.indices(values), values);
  }
  for (const auto& [tensor, values] : sent) {
    CHECK(std::memcmp(bench.download(tensor).data(), values.data(), tensor.bytes()) == 0);
  }
}

TEST_CASE("the optimizer keeps its place in the caller's stream, and waits only for a step",
          "[cuda_device]") {
  const Setting order("EMULATED_ORDER", GENERATE("newest", "oldest", "first-stream", "last-stream"));
  constexpr int64_t count = 5001;
  Workbench caller(make_cuda_device());
  const Tensor ones = caller.constant(DType::bf16, 1, count + 1, 1).slice({1, count + 1});  // Unaligned.
  const Tensor given = caller.constant(DType::bf16, 1, count + 1, 0).slice({1, count + 1});
  const std::array values{Values{given.data, count, Precision::bf16}};
  Job job;
  Optimizer optimizer(job, {{{"weight", {count}}}}, {.stage = GENERATE(1, 3), .device = DeviceChoice::cuda});
  optimizer.use_stream(cuda::native_stream(caller.stream()));
  const auto lend = [&](float value, const std::function<void()>& use) {
    caller.stream().run(op::Scale{ones, given, value});
    use();
    caller.stream().run(op::Scale{ones, given, NAN});
  };

  const int64_t waits_before = emulated::host_waits();
  lend(3, [&] { optimizer.set_weights(0, values); });
  for (const float gradient : {0.5F, 1.5F}) lend(gradient, [&] { optimizer.add_gradients(0, values); });
  CHECK(std::abs(optimizer.step({.learning_rate = 0.25}).gradient_norm - (2 * std::sqrt(count))) < 1e-3);
  const Tensor weights = Tensor::vector(const_cast<void*>(optimizer.weights(0)[0].data), DType::f32, count);
  CHECK(emulated::host_waits() - waits_before == 1);
  CHECK(caller.error(weights, caller.read(caller.constant(DType::f32, 1, count, 2.75F))) < 1e-6);
}

TEST_CASE("the host waits once in a step, to read its result", "[cuda_device]") {
  const Json config = Json::parse(R"({"model_type": "llama", "vocab_size": 50, "hidden_size": 16,
      "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1})");
  const DecoderSpec spec = parse_hf_config({config, "config.json"});
  const DecoderParameters parameters(spec);
  const auto device = make_cuda_device();
  const auto alone = make_single_rank_communicator();
  Replica replica(
      spec, parameters,
      {{GENERATE(0, 1, 2, 3), Reduction::ordered, DType::bf16, DType::bf16, 3}, {DType::bf16, 1, 4}}, *device,
      *alone);
  draw_weights(replica.engine, 1);
  replica.engine.publish_weights();
  MicroBatch batch;
  batch.add_sample(std::vector{1, 2, 3, 4}, std::vector{1, 2, 3, 4});
  const Pass pass{3, replica.decoder.training_order(),
                  [&](Round& round) { replica.decoder.train(round, batch, 1); }};

  const int64_t waits_before = emulated::host_waits();
  int64_t choices_after_first = 0;
  for (int64_t step = 1; step <= 3; ++step) {
    const PassResult result = replica.engine.accumulate_gradients(pass);
    replica.engine.apply(AdamWSettings().by_parameter(*replica.engine.sharding().layout, 1e-3), 1);
    CHECK(result.finite());
    CHECK(emulated::host_waits() - waits_before == step);
    if (step == 1) choices_after_first = emulated::heuristic_calls();
  }
  CHECK(choices_after_first > 0);
  CHECK(emulated::heuristic_calls() == choices_after_first);
}

TEST_CASE("kernels reach elements that lie past 2^32", "[cuda_device]") {
  constexpr int64_t tokens = 6;
  constexpr int64_t width = 64;
  const Setting memory("EMULATED_MEMORY", std::to_string(16 * gibi));
  const auto compute = [&](int64_t stride, bool flash) {
    Workbench bench(make_cuda_device({.fast = {.matmul = false, .attention = flash}}));
    const Tensor whole = bench.allocate(DType::bf16, tokens, stride);
    int64_t taken = 0;
    const auto next = [&] {
      const Tensor view = whole.block({0, tokens}, Range{0, width}.shifted(width * taken++));
      bench.run(op::Convert{bench.random(DType::bf16, tokens, width), view});
      return view;
    };
    const Tensor weight = bench.random(DType::bf16, 1, width);
    const Tensor order = bench.indices({5, 0, 4, 1, 3, 2});
    const Tensor by_row = bench.unwritten(DType::f32, 1, tokens);
    const op::Attention attend{next(), next(),
                               next(), next(),
                               by_row, bench.indices({0, tokens}),
                               width,  default_attention_scale(width)};
    const op::AttentionBackward back{
        attend, next(), next(), next(), next(), {}, bench.unwritten(DType::f32, 1, tokens)};
    const Tensor x = next();
    for (const Operation& operation : std::initializer_list<Operation>{
             attend, back, op::SwiGlu{back.d_q, back.d_k, x}, op::ScatterAddRows{back.d_v, order, x},
             op::Rope{x, order, bench.random(DType::f32, tokens, width), width},
             op::RmsNorm{x, weight, attend.q, by_row, 1e-6F, attend.out},
             op::GatherRows{attend.q, order, x}}) {
      bench.run(operation);
    }
    const Tensor result = bench.unwritten(DType::f32, tokens, width);
    bench.run(op::Matmul{x, bench.random(DType::bf16, width, width), result});
    return bench.read(result).values;
  };
  const bool flash = GENERATE(false, true);
  CHECK(compute(gibi, flash) == compute(1024, flash));
}

TEST_CASE("stochastic rounding keeps the NaN that a GPU makes", "[cuda_device]") {
  Workbench bench(make_cuda_device());
  const auto state = [&] { return bench.constant(DType::bf16, 1, 9, 1); };
  const op::AdamW update{bench.constant(DType::f32, 1, 9, std::bit_cast<float>(0x7fffffffU)),
                         state(),
                         {},
                         state(),
                         state(),
                         {1, 0.9F, 0.1F, 0.999F, 0.001F, 1e-8F, 1, 1e-4F, 1},
                         7};
  bench.run(update);
  for (const double weight : bench.read(update.weights).values) CHECK(std::isnan(weight));
}

TEST_CASE("out of memory names what was asked for and what was free", "[cuda_device]") {
  const Setting memory("EMULATED_MEMORY", std::to_string(gibi));
  const auto device = make_cuda_device();
  size_t available = 0;  // Less than all, if a device that failed in another test has kept its memory.
  size_t total = 0;
  REQUIRE(cudaMemGetInfo(&available, &total) == cudaSuccess);
  const DeviceMemory held = device->allocate(static_cast<int64_t>(available) - (768 * mebi));
  CHECK_THROWS_WITH(device->allocate(2 * gibi),
                    ContainsSubstring("asked for 2.0 GiB, and 768.0 MiB of 1.0 GiB is free"));
  Workbench bench(make_cuda_device());
  const Tensor values = bench.unwritten(DType::f32, 1, 1);
  bench.run(op::Zero{values});
  CHECK(bench.read(values)(0, 0) == 0);
}

TEST_CASE("a matmul that cuBLASLt lacks is computed all the same, and reported once", "[cuda_device]") {
  const Setting fault("EMULATED_FAULT", GENERATE("no_algorithm", "late_refusal"));
  std::vector<std::string> notices;
  Workbench bench(
      make_cuda_device({.notify = [&](const Message& message) { notices.push_back(message.text); }}));
  for (int64_t size = 1; size <= 12; ++size) {
    const op::Matmul matmul{bench.constant(DType::f32, size, size + 1, 2),
                            bench.constant(DType::f32, size + 1, 8, 3), bench.unwritten(DType::f32, size, 8)};
    bench.run(matmul);
    CHECK(bench.read(matmul.out).values == std::vector(size * 8, 6.0 * static_cast<double>(size + 1)));
  }
  REQUIRE(notices.size() == 1);
  CHECK_THAT(notices[0], ContainsSubstring("slower"));
}

TEST_CASE("a bias that has no epilogue is added by a kernel, without leaving cuBLASLt", "[cuda_device]") {
  const Setting fault("EMULATED_FAULT", "no_epilogue");
  Workbench fast(make_cuda_device({.notify = [](const Message& message) { FAIL(message.text); }}));
  Workbench plain(make_reference_gpu({}));
  const DType type = GENERATE(DType::f32, DType::bf16);
  CHECK(check::linear_mismatch({9, 24, 40, type, type, true, true}, fast, plain).empty());
}

TEST_CASE("an fp32 addend is added to the finished product", "[cuda_device]") {
  const float alpha = GENERATE(1.0F, 0.25F, 0.3F);
  const bool has_bias = GENERATE(false, true);
  Workbench bench(make_cuda_device());
  const Tensor sum = bench.random(DType::f32, 9, 24);
  op::Matmul matmul{.a = bench.random(DType::bf16, 9, 40),
                    .b = bench.random(DType::bf16, 40, 24),
                    .out = bench.unwritten(DType::f32, 9, 24),
                    .alpha = alpha,
                    .bias = has_bias ? bench.random(DType::f32, 1, 24) : Tensor{}};
  const Tensor want = matmul.out;
  bench.run(matmul);
  bench.run(op::Scale{want, want, 1, sum});
  matmul.out = matmul.addend = sum;
  bench.run(matmul);
  CHECK(bench.download(sum) == bench.download(want));
}

TEST_CASE("a column sum that accumulates adds the old value to the finished sum", "[cuda_device]") {
  const DType type = GENERATE(DType::f32, DType::bf16);
  const int64_t rows = GENERATE(37, 2100);
  Workbench bench(make_cuda_device());
  const Tensor x = bench.random(type, rows, 16);
  const Tensor scratch = bench.allocate(type, rows, 16);
  const Tensor weight = bench.random(type, 1, 16);
  const Tensor inverse_rms = bench.random(DType::f32, 1, rows);
  const Tensor positions = bench.indices(bench.random_indices(rows, 5));
  const Tensor table = bench.random(DType::f32, 5, 16);
  const auto check_adds_last = [&](const std::function<Operation(const Tensor&, bool)>& sum_into) {
    const Tensor got = bench.random(DType::f32, 1, 16, 30);
    const Tensor want = bench.unwritten(DType::f32, 1, 16);
    bench.run(op::Copy{x, scratch});
    bench.run(sum_into(want, false));
    bench.run(op::Scale{want, want, 1, got});
    bench.run(op::Copy{x, scratch});
    bench.run(sum_into(got, true));
    CHECK(bench.read(got).values == bench.read(want).values);
  };
  check_adds_last([&](const Tensor& sum, bool adds) { return op::SumColumns{x, sum, adds}; });
  check_adds_last([&](const Tensor& sum, bool adds) {
    return op::RmsNormBackward{x, weight, inverse_rms, scratch, scratch, sum, false, adds};
  });
  check_adds_last(
      [&](const Tensor& sum, bool adds) { return op::Rope{scratch, positions, table, 16, true, sum, adds}; });
}

TEST_CASE("an epilogue that adds too early is found, and a separate kernel keeps the bits", "[cuda_device]") {
  const check::LinearShape shape{70, 24, 40};
  Workbench bench(make_cuda_device());
  CHECK(check::accumulates_exactly(shape, bench));
  const Setting fault("EMULATED_FAULT", "early_addend");
  CHECK(!check::accumulates_exactly(shape, bench));
  set_addend_mode(bench.device(), AddendMode::separate_kernel);
  CHECK(check::accumulates_exactly(shape, bench));
}

TEST_CASE("a product that outgrows the workspace is finished in tiles", "[cuda_device]") {
  const std::unique_ptr<Device> device = make_cuda_device();
  // Only a communication stream has a workspace that is small enough for a quick test.
  const std::unique_ptr<Stream> stream = device->make_stream(StreamRole::communication);
  check::Bench bench(*device);
  const Transpose transpose = GENERATE(Transpose::a, Transpose::b);
  const auto operand = [&](int64_t size) {
    return transpose == Transpose::a ? bench.random(DType::bf16, 2, size)
                                     : bench.random(DType::bf16, size, 2);
  };
  const Tensor want = bench.unwritten(DType::f32, 520, 301);
  const Tensor got = bench.unwritten(DType::f32, 520, 301);
  op::Matmul matmul{operand(520),
                    operand(301),
                    want,
                    transpose,
                    bench.random(DType::f32, 520, 301),
                    0.3F,
                    bench.random(DType::f32, 1, 301)};
  bench.run(matmul);
  bench.stream().synchronize();
  matmul.out = got;
  stream->run(matmul);
  stream->synchronize();
  CHECK((bench.download(got) == bench.download(want)));
}

TEST_CASE("a host function runs in its turn, and its failure reaches the next wait", "[cuda_device]") {
  Workbench bench(make_cuda_device());
  std::vector<int> order;
  bench.stream().call([&] { order.push_back(1); });
  bench.stream().call([&] { order.push_back(2); });
  bench.stream().synchronize();
  CHECK(order == std::vector{1, 2});
  bench.stream().call([] { throw SystemError("the cause"); });
  CHECK_THROWS_WITH(bench.stream().synchronize(), "the cause");
}

TEST_CASE("the caller keeps its current GPU, and no other GPU is opened", "[cuda_device]") {
  const Setting gpus("EMULATED_GPUS", "40");
  // Other tests may have opened the first few.
  const Setting visible("CUDA_VISIBLE_DEVICES", "37,38,39");
  const auto current_after_a_step = [](std::optional<int> own) {
    if (own) cudaSetDevice(*own);
    {
      Job job;
      Optimizer optimizer(job, {{{"weight", {9}}}}, {.device = DeviceChoice::cuda, .gpu = 2});
      Workbench bench(make_cuda_device({.index = 2}));
      optimizer.use_stream(cuda::native_stream(bench.stream()));
      const Tensor ones = bench.constant(DType::f32, 3, 3, 1);
      bench.run(op::Matmul{ones, ones, bench.unwritten(DType::f32, 3, 3)});
      const std::array values{Values{ones.data, 9}};
      optimizer.set_weights(0, values);
      optimizer.add_gradients(0, values);
      optimizer.step({.learning_rate = 0.25});
      gpu_memory(2);
    }
    int current = -1;
    cudaGetDevice(&current);
    return current;
  };
  CHECK(std::async(std::launch::async, current_after_a_step, 1).get() == 1);
  std::async(std::launch::async, current_after_a_step, std::nullopt).get();
  CHECK(!emulated::has_opened(37));
}

TEST_CASE("a download of offloaded memory waits for the stream, and has a deadline", "[cuda_device]") {
  static std::atomic<bool> released;
  {
    Workbench bench(make_cuda_device({.timeout = 2s}));
    const DeviceMemory memory = bench.device().allocate_pinned(12);
    const Tensor offloaded = Tensor::vector(memory.get(), DType::f32, 3);
    bench.run(op::Copy{bench.constant(DType::f32, 1, 3, 7), offloaded});
    CHECK(bench.read(offloaded).values == std::vector(3, 7.0));
    emulated::enqueue(cuda::native_stream(bench.stream()), "stuck", [] { return released.load(); });
    CHECK_THROWS_WITH(bench.read(offloaded), ContainsSubstring("ddp_timeout"));
  }
  released = true;
}

TEST_CASE("the checks at full size pass right kernels, and name wrong ones", "[cuda_device]") {
  Workbench fast(make_cuda_device());
  Workbench plain(make_reference_gpu({}));
  std::mt19937 generator(1);
  const auto size = [&] { return std::uniform_int_distribution<int64_t>(1, 70)(generator); };
  using enum DType;
  for (const auto& [input, output] : {std::pair{f32, f32}, {bf16, bf16}, {bf16, f32}}) {
    for (int trial = 0; trial < 4; ++trial) {
      CHECK(check::linear_mismatch({size(), size(), size(), input, output}, fast, plain).empty());
    }
  }
  CHECK(check::attention_mismatch({2, 70, 2, 1, 64}, fast, plain).empty());
  {
    const Setting fault("EMULATED_FAULT", "large_matmul");
    CHECK_THAT(check::linear_mismatch({8, 256, 16}, fast, plain),
               ContainsSubstring("input gradient of 8 tokens and a weight of 16 x 256: row 0 is off by 0."));
  }
  {
    const Setting fault("EMULATED_FAULT", "no_bias");
    CHECK_THAT(check::linear_mismatch({.tokens = 8, .in_features = 24, .out_features = 16, .has_bias = true},
                                      fast, plain),
               ContainsSubstring("forward pass"));
  }
  const Setting fault("EMULATED_FAULT", "mma");
  CHECK_THAT(check::attention_mismatch({1, 20, 1, 1, 64}, fast, plain), ContainsSubstring("out of 1 x 20"));
}

TEST_CASE("operations are timed by name, however many wait in a stream", "[cuda_device]") {
  const auto times = std::make_shared<OperationTimes>();
  Workbench bench(make_cuda_device({.operation_times = times}));
  const Tensor x = bench.constant(DType::f32, 5, 3, 1);
  const Tensor weight = bench.constant(DType::f32, 7, 3, 1);
  const Tensor y = bench.unwritten(DType::f32, 5, 7);
  bench.run(op::Zero{y});
  times->start();
  bench.run(op::Matmul{x, weight, y, Transpose::b});
  bench.run(op::Matmul{y, x, weight, Transpose::a});
  for (int i = 0; i < 4100; ++i) bench.run(op::Copy{x.slice({0, 1}), y.slice({0, 1})});
  bench.stream().synchronize();
  const auto totals = times->totals();
  CHECK(totals.size() == 3);
  CHECK(totals.at("Copy").calls == 4100);
  for (const char* name : {"Matmul, forward, 7 x 3", "Matmul, weight gradient, 7 x 3"}) {
    CHECK(totals.at(name).flops == 2 * 5 * 7 * 3);
    CHECK(totals.at(name).seconds > 0);
  }
}

TEST_CASE("a wait for work that never ends has a deadline", "[cuda_device]") {
  static std::atomic<bool> released;
  {
    Workbench bench(make_cuda_device({.timeout = 100ms}));
    const Tensor ones = bench.constant(DType::f32, 8, 8, 1);
    bench.run(op::Matmul{ones, ones, bench.unwritten(DType::f32, 8, 8)});  // cuBLASLt must not wait either.
    emulated::enqueue(cuda::native_stream(bench.stream()), "stuck", [] { return released.load(); });
    CHECK_THROWS_WITH(bench.stream().synchronize(), ContainsSubstring("ddp_timeout"));
  }
  released = true;
}

}  // namespace
}  // namespace zrun::test
