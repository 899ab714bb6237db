// What the GPU's attention kernels promise beyond the conformance suite, on the emulated GPU.

#include "comm/communicator.h"
#include "compute/check/plain_device.h"
#include "model/hf_config.h"
#include "runtime/session/hardware/kernel_check.h"
#include "test/support/checks.h"
#include "test/support/setting.h"
#include "test/support/workbench.h"

namespace zrun::test {
namespace {

// Hands out bf16 matrices, each in an allocation of its own or all as column blocks of one.
class ColumnBlocks {
 public:
  ColumnBlocks(Workbench& bench, int64_t rows, int64_t columns, bool joined)
      : bench_(bench), whole_(bench.unwritten(DType::bf16, rows, columns)), joined_(joined) {}

  Tensor random(int64_t columns) {
    const Tensor alone = bench_.random(DType::bf16, whole_.rows, columns);
    if (!joined_) return alone;
    const Tensor block = whole_.block({0, whole_.rows}, Range{0, columns}.shifted(taken_));
    taken_ += columns;
    bench_.run(op::Convert{alone, block});
    return block;
  }

 private:
  Workbench& bench_;
  Tensor whole_;
  bool joined_;
  int64_t taken_ = 0;
};

std::vector<double> values_in(Workbench& bench, const Tensor& view) {
  const Tensor copy = bench.unwritten(DType::f32, view.rows, view.columns);
  bench.run(op::Convert{view, copy});
  return bench.read(copy).values;
}

TEST_CASE("column blocks of a joined buffer take the tensor cores, with the same bits", "[cuda_attention]") {
  const int64_t size = GENERATE(32, 160);
  constexpr int64_t tokens = 128;  // The two query heads are then split.
  const auto compute = [&](bool joined, bool fast) {
    Workbench bench(make_cuda_device({.fast = {.attention = fast}}));
    ColumnBlocks blocks(bench, tokens, 12 * size, joined);
    const auto statistics = [&] { return bench.unwritten(DType::f32, 2, tokens); };
    const op::Attention attend{blocks.random(2 * size),
                               blocks.random(size),
                               blocks.random(size),
                               blocks.random(2 * size),
                               statistics(),
                               bench.indices({0, 50, tokens}),
                               size,
                               default_attention_scale(size),
                               9};
    const op::AttentionBackward back{attend,
                                     blocks.random(2 * size),
                                     blocks.random(2 * size),
                                     blocks.random(size),
                                     blocks.random(size),
                                     {},
                                     statistics()};
    bench.run(attend);
    bench.run(back);
    return std::array{values_in(bench, attend.out), values_in(bench, back.d_q), values_in(bench, back.d_k),
                      values_in(bench, back.d_v)};
  };
  const auto joined = compute(true, true);
  CHECK(joined == compute(false, true));
  // The plain kernels round differently, which shows that they did not run.
  CHECK(joined[0] != compute(true, false)[0]);
}

TEST_CASE("a sampled sequence's attention does not depend on its batch", "[cuda_attention]") {
  // The batch has so many heads that it takes two launches, and that a block takes two splits of the long
  // sequence. Alone, that sequence has a block for each split.
  constexpr int64_t sequences = 266;
  constexpr int64_t heads = 16;
  constexpr int64_t size = 128;
  constexpr int32_t long_prompt = 8000;
  constexpr int64_t long_sequence = 200;
  Workbench bench(make_cuda_device());
  std::vector<int32_t> rows;
  for (int32_t i = 0; i < sequences; ++i) {
    const int32_t prompt = i == long_sequence ? long_prompt : 1 + (i % 50);
    rows.insert(rows.end(), {0, prompt, long_prompt + (2 * i), long_prompt + (2 * i) + 1 + (i % 2)});
  }
  ColumnBlocks blocks(bench, sequences, (heads + 2) * size, true);
  const auto cache = [&] { return bench.random(DType::bf16, long_prompt + (2 * sequences), size); };
  const op::CachedAttention batch{blocks.random(heads * size),
                                  blocks.random(size),
                                  blocks.random(size),
                                  bench.unwritten(DType::bf16, sequences, heads * size),
                                  cache(),
                                  cache(),
                                  bench.indices(rows),
                                  size,
                                  default_attention_scale(size)};
  bench.run(batch);
  for (const int64_t sequence : {int64_t{0}, long_sequence, sequences - 1}) {
    CAPTURE(sequence);
    const Range own{sequence, sequence + 1};
    op::CachedAttention alone = batch;
    for (Tensor* tensor : {&alone.q, &alone.k, &alone.v}) *tensor = tensor->row_range(own);
    alone.out = bench.unwritten(DType::bf16, 1, heads * size);
    alone.cache_rows = batch.cache_rows.slice({4 * own.begin, 4 * own.end});
    bench.run(alone);
    CHECK(bench.read(alone.out).values == bench.read(batch.out.row_range(own)).values);
  }
}

TEST_CASE("split-KV's start-up check passes it, and finds faulty tensor cores", "[cuda_attention]") {
  Workbench fast(make_cuda_device());
  Workbench plain(make_reference_gpu({}));
  const std::vector cases = GENERATE(check::cached_attention_cases(DType::bf16, 12, 2, 128, 0),
                                     check::cached_attention_cases(DType::bf16, 71, 1, 64, 4096));
  CHECK(first_mismatch(cases, fast, plain).empty());
  const Setting fault("EMULATED_FAULT", "mma");
  CHECK_THAT(first_mismatch(cases, fast, plain), ContainsSubstring("out["));
}

TEST_CASE("a run's start says which head sizes are slow", "[cuda_attention]") {
  const auto [size, slow] = GENERATE(std::pair{40, false}, std::pair{16, true}, std::pair{264, true});
  Json config = Json::parse(R"({"model_type": "llama", "vocab_size": 48, "hidden_size": 16,
      "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 1})");
  config["head_dim"] = size;
  const auto alone = make_single_rank_communicator();
  std::string said;
  const FastKernels passed =
      check_fast_kernels({}, parse_hf_config({config, "config.json"}), DType::bf16, true, *alone,
                         [&](const Message& message) { said += message.text; });
  CHECK(passed == FastKernels{});
  CHECK((said.find("attention is slow") != std::string::npos) == slow);
}

TEST_CASE("attention's large cases agree with plain loops", "[cuda_attention]") {
  if (std::getenv("ZRUN_TEST_THOROUGHLY") == nullptr) SKIP("ZRUN_TEST_THOROUGHLY is not set");
  std::vector<check::Case> cases = check::conformance_cases();
  std::erase_if(cases, [](const check::Case& which) {
    return !which.large || !which.operation.ends_with("Attention") || !which.details.starts_with("bf16");
  });
  REQUIRE(!cases.empty());
  Workbench fast(make_cuda_device());
  Workbench plain(check::make_plain_device());
  for (const check::Case& which : cases) {
    CHECK_THAT(first_mismatch({which}, fast, plain), Catch::Matchers::Equals(""));
  }
}

}  // namespace
}  // namespace zrun::test
