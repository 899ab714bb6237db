// Times the operations of one of zrun's fast paths on a GPU, and those that the same work takes without it.
// Usage: time_fast_paths NAME real|tiny. It prints a line of JSON for each comparison.

#include <map>

#include "compute/check/full_size.h"
#include "compute/check/rates.h"
#include "compute/cuda/gpu.h"
#include "core/json.h"

namespace zrun {
namespace {

using Operations = std::vector<Operation>;
using enum DType;

struct Sizes {
  int64_t tokens;
  int64_t hidden;
  int64_t kv;  // The columns of k, and of v.
  int64_t intermediate;
  int64_t vocabulary;
  int64_t head_rows;  // In one chunk of logits.
  int64_t layers;

  // The outputs of each group of linear layers that reads one input.
  std::vector<std::vector<int64_t>> joinable() const {
    return {{hidden, kv, kv}, {intermediate, intermediate}};
  }
};

constexpr Sizes qwen_1_5b{16'384, 1536, 256, 8960, 151'936, 1664, 28};
constexpr Sizes llama_8b{4096, 4096, 1024, 14'336, 128'256, 2048, 32};
constexpr Sizes tiny_model{8, 16, 8, 24, 40, 4, 2};

Tensor column_block(const Tensor& matrix, Range columns) { return matrix.block({0, matrix.rows}, columns); }

std::vector<Range> end_to_end(const std::vector<int64_t>& sizes) {
  std::vector<Range> ranges;
  int64_t end = 0;
  for (const int64_t size : sizes) {
    ranges.push_back({end, end + size});
    end += size;
  }
  return ranges;
}

class Comparisons {
 public:
  explicit Comparisons(bool tiny)
      : tiny_(tiny), full_(tiny ? tiny_model : qwen_1_5b), adapted_(tiny ? tiny_model : llama_8b) {}

  // The adapters of q, k, v and of gate, up in a recomputed layer.
  void lora() {
    for (const std::vector<int64_t>& outputs : adapted_.joinable()) {
      Operations separate;
      for (const int64_t size : outputs) add_separate_adapter(separate, size);
      compare(fmt::format("{} adapters on one input, stacked and converted once a pass", outputs.size()),
              separate, stacked_adapters(end_to_end(outputs)), adapted_.layers);
    }
  }

  // There is no switch for the split, but a grid of 512 blocks gets none. Short samples pad it to that size,
  // and add about a tenth to the work.
  void attention_backward() {
    const int32_t length = tiny_ ? 16 : 4096;
    const int32_t short_length = tiny_ ? 16 : 64;
    const check::AttentionShape shape{1, length, tiny_ ? 2 : 12, 2, tiny_ ? 64 : 128};
    check::AttentionShape padded = shape;
    padded.samples = 4;
    op::AttentionBackward unsplit = check::random_attention(bench_, bf16, padded);
    std::vector<int32_t> starts{0};
    for (int32_t start = length; start <= 4 * length; start += short_length) starts.push_back(start);
    unsplit.forward.sample_starts = bench_.indices(starts);
    const op::AttentionBackward split = check::random_attention(bench_, bf16, shape);
    bench_.run(unsplit.forward);
    bench_.run(split.forward);
    compare("attention's backward pass with a group's heads split among blocks", {unsplit}, {split},
            full_.layers);
  }

  void head_sizes() {
    for (int64_t size = 32; size <= 256; size += 32) {
      const op::AttentionBackward back = check::random_attention(
          bench_, bf16,
          tiny_ ? check::AttentionShape{1, 4, 1, 1, size} : check::AttentionShape{4, 1024, 8, 2, size});
      compare_with_plain(fmt::format("flash attention, both passes, head size {}", size),
                         {back.forward, back});
    }
  }

  void split_kv() {
    const int32_t length = tiny_ ? 9 : 4096;
    const int64_t head_size = tiny_ ? 64 : 128;
    const int64_t wide = (tiny_ ? 2 : 32) * head_size;
    const int64_t narrow = (tiny_ ? 1 : 8) * head_size;
    for (const int32_t sequences : {1, 16}) {
      std::vector<int32_t> rows;
      for (int32_t first = 0; first < sequences * length; first += length) {
        rows.insert(rows.end(), {first, first + length - 1, first + length - 1, first + length});
      }
      const int64_t cached = int64_t{sequences} * length;
      compare_with_plain(
          fmt::format("split-KV attention of {} x {} cached tokens", sequences, length),
          {op::CachedAttention{random(sequences, wide), random(sequences, narrow), random(sequences, narrow),
                               random(sequences, wide), random(cached, narrow), random(cached, narrow),
                               bench_.indices(rows), head_size, default_attention_scale(head_size)}});
    }
  }

  void accumulation() {
    const Sizes& n = full_;
    Operations folded;
    Operations in_epilogue;
    for (const auto& [in, out] : {std::pair{n.hidden, n.hidden + (2 * n.kv)},
                                  {n.hidden, n.hidden},
                                  {n.hidden, 2 * n.intermediate},
                                  {n.intermediate, n.hidden}}) {
      const Tensor sum = random(out, in, f32);
      const op::Matmul fresh{random(n.tokens, out), random(n.tokens, in), random(out, in, f32), Transpose::a};
      folded.insert(folded.end(), {fresh, op::Fold{fresh.out.shaped(1, sum.elements()),
                                                   sum.shaped(1, sum.elements()), true}});
      in_epilogue.emplace_back(op::Matmul{fresh.a, fresh.b, sum, Transpose::a, sum});
    }
    compare("a layer's weight gradients added by the matmul, not by Fold", folded, in_epilogue, n.layers);
  }

  void logits() {
    const Sizes& n = full_;
    const Tensor x = bench_.normal(bf16, n.head_rows, n.hidden, 0.05F);
    const Tensor weight = random(n.vocabulary, n.hidden);
    const Tensor narrow = random(n.head_rows, n.vocabulary);
    const Tensor targets = bench_.indices(bench_.random_indices(n.head_rows, n.vocabulary));
    const auto head = [&](const Tensor& values) -> Operations {
      return {op::Matmul{x, weight, values, Transpose::b},
              op::CrossEntropy{values, targets, random(1, n.head_rows, f32), narrow}};
    };
    compare("a chunk of bf16 logits, read once, against fp32 logits",
            head(random(n.head_rows, n.vocabulary, f32)), head(narrow), ceil_div(n.tokens, n.head_rows));
  }

  void norm_and_bias() {
    const Sizes& n = full_;
    const op::RmsNormBackward fused{random(n.tokens, n.hidden),
                                    random(1, n.hidden),
                                    random(1, n.tokens, f32),
                                    random(n.tokens, n.hidden),
                                    random(n.tokens, n.hidden),
                                    random(1, n.hidden, f32),
                                    true};
    op::RmsNormBackward in_two_passes = fused;
    in_two_passes.weight = random(1, n.hidden, f32);  // Mixed types take the general kernels.
    compare("a norm's two gradients in one pass", {in_two_passes}, {fused}, 2 * n.layers);

    const int64_t outputs = n.hidden + (2 * n.kv);
    const op::Matmul bare{fused.x, random(outputs, n.hidden), random(n.tokens, outputs), Transpose::b};
    op::Matmul biased = bare;
    biased.bias = random(1, outputs);
    const Tensor in_each_row{biased.bias.data, bf16, n.tokens, outputs, 0};
    compare("a bias added by the matmul", {bare, op::Scale{bare.out, bare.out, 1, in_each_row}}, {biased},
            n.layers);
  }

  // One column less sends an operation to its general kernel, whose accesses are as wide but branch.
  void elementwise() {
    const Sizes& n = full_;
    const std::array buffers{random(n.tokens, n.intermediate), random(n.tokens, n.intermediate),
                             random(n.tokens, n.intermediate)};
    const auto swiglu = [&](int64_t columns) -> Operations {
      const auto view = [&](size_t index) { return column_block(buffers.at(index), {0, columns}); };
      return {op::SwiGlu{view(0), view(1), view(2)}, op::SwiGluBackward{view(0), view(1), view(2)}};
    };
    compare("SwiGLU's two passes without branches", swiglu(n.intermediate - 1), swiglu(n.intermediate),
            n.layers);
    const Tensor weight = random(1, n.hidden);
    const Tensor inverse_rms = random(1, n.tokens, f32);
    const Tensor x = random(n.tokens, n.hidden);
    const Tensor out = random(n.tokens, n.hidden);
    const auto norm = [&](int64_t columns) -> Operations {
      return {op::RmsNorm{column_block(x, {0, columns}), column_block(weight, {0, columns}),
                          column_block(out, {0, columns}), inverse_rms, 1e-6F}};
    };
    compare("a norm without branches", norm(n.hidden - 1), norm(n.hidden), 2 * n.layers);
  }

  void joined_matmuls() {
    const Sizes& n = full_;
    const auto passes = [&](const std::vector<int64_t>& outputs) {
      Operations operations;
      const Tensor x = random(n.tokens, n.hidden);
      const Tensor d_x = random(n.tokens, n.hidden);
      for (const int64_t size : outputs) {
        const Tensor weight = random(size, n.hidden);
        const Tensor out = random(n.tokens, size);
        const Tensor addend = operations.empty() ? Tensor{} : d_x;
        operations.insert(operations.end(), {op::Matmul{x, weight, out, Transpose::b},
                                             op::Matmul{out, weight, d_x, Transpose::neither, addend},
                                             op::Matmul{out, x, random(size, n.hidden, f32), Transpose::a}});
      }
      return operations;
    };
    for (const std::vector<int64_t>& outputs : n.joinable()) {
      const Operations separate = passes(outputs);
      compare(fmt::format("{} linear layers on one input, joined", outputs.size()), separate,
              passes({end_to_end(outputs).back().end}), n.layers);
    }
  }

 private:
  static constexpr int64_t lora_rank = 16;

  Tensor random(int64_t rows, int64_t columns, DType type = bf16) {
    return bench_.normal(type, rows, columns);
  }

  // Each use converts A or B, each projection goes through fp32 and a Scale, and x A' is computed three
  // times.
  void add_separate_adapter(Operations& operations, int64_t outputs) {
    const Sizes& n = adapted_;
    const Tensor x = random(n.tokens, n.hidden);
    const Tensor d_x = random(n.tokens, n.hidden);
    const Tensor out = random(n.tokens, outputs);
    const Tensor sums = random(n.tokens, lora_rank, f32);
    const Tensor hidden = random(n.tokens, lora_rank);
    const Tensor d_hidden = random(n.tokens, lora_rank);
    const op::Convert a{random(lora_rank, n.hidden, f32), random(lora_rank, n.hidden)};
    const op::Convert b{random(outputs, lora_rank, f32), random(outputs, lora_rank)};
    const Operations project{a, op::Matmul{x, a.out, sums, Transpose::b}, op::Scale{sums, hidden, 2}};
    const Operations expand{b, op::Matmul{hidden, b.out, out, Transpose::b, out}};
    const Operations input_gradient{b, op::Matmul{out, b.out, sums}, op::Scale{sums, d_hidden, 2}, a,
                                    op::Matmul{d_hidden, a.out, d_x, Transpose::neither, d_x}};
    const Operations weight_gradients{
        op::Matmul{out, hidden, random(outputs, lora_rank, f32), Transpose::a},
        op::Matmul{d_hidden, x, random(lora_rank, n.hidden, f32), Transpose::a}};
    for (const Operations& part :
         {project, expand, project, expand, input_gradient, project, weight_gradients}) {
      operations.insert(operations.end(), part.begin(), part.end());
    }
  }

  // As model/lora.cpp runs them. They go before the frozen layer's matmuls, which then add to their results.
  Operations stacked_adapters(const std::vector<Range>& outputs) {
    const Sizes& n = adapted_;
    const int64_t ranks = std::ssize(outputs) * lora_rank;
    const Tensor x = random(n.tokens, n.hidden);
    const Tensor out = random(n.tokens, outputs.back().end);
    const Tensor a = random(ranks, n.hidden);
    const Tensor hidden = random(n.tokens, ranks);
    const Tensor d_hidden = random(n.tokens, ranks);
    const int64_t elements = a.elements() + (out.columns * lora_rank);
    const op::Convert convert{random(1, elements, f32), random(1, elements)};
    Operations operations{convert, convert, op::Matmul{x, a, hidden, Transpose::b, {}, 2}};
    Range own{0, lora_rank};
    for (const Range columns : outputs) {
      const Tensor b = random(columns.size(), lora_rank);
      const op::Matmul expand{column_block(hidden, own), b, column_block(out, columns), Transpose::b};
      operations.insert(operations.end(),
                        {expand, expand, op::Matmul{expand.out, b, column_block(d_hidden, own), {}, {}, 2},
                         op::Matmul{expand.out, expand.a, random(b.rows, lora_rank, f32), Transpose::a}});
      own = own.shifted(lora_rank);
    }
    operations.insert(operations.end(),
                      {op::Matmul{d_hidden, a, random(n.tokens, n.hidden)},
                       op::Matmul{d_hidden, x, random(ranks, n.hidden, f32), Transpose::a}});
    return operations;
  }

  double milliseconds(check::Bench& bench, const Operations& operations) const {
    return 1e3 / check::runs_per_second(bench, operations, tiny_ ? 0 : 0.1);
  }

  // `repeats` says how often a micro-batch has this work.
  void compare(const std::string& what, const Operations& without, const Operations& with, int64_t repeats) {
    // The second round starts from the clock speed that the first has settled at.
    Json line;
    for (int round = 0; round < 2; ++round) {
      line = {{"what", what},
              {"without_ms", milliseconds(bench_, without)},
              {"with_ms", milliseconds(bench_, with)},
              {"repeats", repeats}};
    }
    fmt::print("{}\n", line.dump());
  }

  void compare_with_plain(const std::string& what, const Operations& operations) {
    const double with = milliseconds(bench_, operations);
    check::Bench plain(make_cuda_device({.fast = {.attention = false}}));
    fmt::print(
        "{}\n",
        Json{{"what", what}, {"without_ms", milliseconds(plain, operations)}, {"with_ms", with}}.dump());
  }

  bool tiny_;
  Sizes full_;     // Of the model that is fully trained.
  Sizes adapted_;  // Of the model with LoRA.
  check::Bench bench_{make_cuda_device(
      {.notify = [](const Message& message) { fmt::print("warning: {}\n", message.text); }})};
};

void time_fast_path(const std::vector<std::string>& words) {
  const std::map<std::string, void (Comparisons::*)()> by_name{
      {"lora", &Comparisons::lora},
      {"attention_backward", &Comparisons::attention_backward},
      {"head_sizes", &Comparisons::head_sizes},
      {"split_kv", &Comparisons::split_kv},
      {"accumulation", &Comparisons::accumulation},
      {"logits", &Comparisons::logits},
      {"norm_and_bias", &Comparisons::norm_and_bias},
      {"elementwise", &Comparisons::elementwise},
      {"joined_matmuls", &Comparisons::joined_matmuls}};
  if (words.size() != 2 || !by_name.contains(words[0]) || (words[1] != "real" && words[1] != "tiny")) {
    throw InputError("usage: time_fast_paths NAME real|tiny; bench/gpu/part_fast_paths.py has the names");
  }
  Comparisons comparisons(words[1] == "tiny");
  (comparisons.*by_name.at(words[0]))();
}

}  // namespace
}  // namespace zrun

int main(int count, char** words) {
  try {
    zrun::time_fast_path({words + 1, words + count});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
