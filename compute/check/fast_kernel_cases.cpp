// The conformance cases of the operations that have a fast kernel and a plain one: matmul and attention.

#include <fmt/ranges.h>

#include "compute/check/case_list.h"

namespace zrun::check {
namespace {

constexpr std::array transposes{Transpose::neither, Transpose::a, Transpose::b};

enum class Addend { none, out, separate };
constexpr std::array addends{Addend::none, Addend::out, Addend::separate};

struct MatmulCase {
  DType type;
  DType out_type;
  std::array<int64_t, 3> sizes;  // Rows, columns and depth.
  Transpose transpose;
  Addend addend;
  bool tf32 = false;

  std::string details() const {
    constexpr std::array transpose_names{"", ", a transposed", ", b transposed"};
    constexpr std::array addend_names{"", ", added to out", ", with an addend"};
    return fmt::format("{} into {}, {}{}{}", type_name(type), type_name(out_type), fmt::join(sizes, " x "),
                       transpose_names.at(static_cast<size_t>(transpose)),
                       addend_names.at(static_cast<size_t>(addend)));
  }

  void operator()(Trial& trial) const {
    const auto [rows, columns, depth] = sizes;
    const Form out{out_type, rows, columns};
    // A library may round the product before it adds the addend, so small elements get no closer check.
    const Tolerance tolerance{tf32 ? 2e-3 : tolerance_of(out_type).relative, 4};
    op::Matmul matmul{
        .a = trial.input("a", transpose == Transpose::a ? Form{type, depth, rows} : Form{type, rows, depth}),
        .b = trial.input("b",
                         transpose == Transpose::b ? Form{type, columns, depth} : Form{type, depth, columns}),
        .out = addend == Addend::out ? trial.updated("out", out, tolerance)
                                     : trial.output("out", out, tolerance),
        .transpose = transpose};
    if (addend != Addend::none) {
      matmul.addend = addend == Addend::out ? matmul.out : trial.input("addend", out);
    }
    trial.run(matmul);
  }
};

// Every output type, transpose and addend.
std::vector<MatmulCase> matmul_variants(DType type, std::array<int64_t, 3> sizes) {
  std::vector<MatmulCase> matmuls;
  for (const DType out_type : float_types) {
    if (out_type == DType::bf16 && type == DType::f32) continue;
    for (const Transpose transpose : transposes) {
      for (const Addend addend : addends) matmuls.push_back({type, out_type, sizes, transpose, addend});
    }
  }
  return matmuls;
}

// Runs attention forward, then backward.
struct AttentionCase {
  DType type;
  int64_t heads;
  int64_t kv_heads;
  int64_t head_size;
  int64_t window;
  std::vector<int32_t> starts;
  bool sums_in_d_q = false;
  bool halves_scale = false;  // Finds a kernel that derives the scale from the head size.

  std::string details() const {
    return fmt::format("{}, {} heads on {} of size {}, window {}, samples at {}{}{}", type_name(type), heads,
                       kv_heads, head_size, window, fmt::join(starts, " "),
                       sums_in_d_q ? ", sums in d_q" : "", halves_scale ? ", half the scale" : "");
  }

  void operator()(Trial& trial) const {
    const int64_t tokens = starts.back();
    const Form wide{type, tokens, heads * head_size};
    const Form narrow{type, tokens, kv_heads * head_size};
    const Form statistics{DType::f32, heads, tokens};
    // In bf16 the backward pass starts from a rounded `out`, and tensor cores take rounded probabilities. An
    // element's error thus follows the largest terms of its sum, which are far above the tensor's typical
    // size.
    const Tolerance tolerance{tolerance_of(type).relative, 16};
    // Peaked scores exercise the running maximum. But their gradients nearly cancel, and it takes many tokens
    // to average out what rounding then does.
    const std::vector<float> queries =
        trial.bench().random_values(tokens * wide.columns, tokens > 256 ? 2 : 1);
    const op::Attention forward{.q = trial.input("q", wide, queries),
                                .k = trial.input("k", narrow),
                                .v = trial.input("v", narrow),
                                .out = trial.output("out", wide, tolerance),
                                .logsumexp = trial.output("logsumexp", statistics),
                                .sample_starts = trial.indices("sample_starts", starts),
                                .head_size = head_size,
                                .scale = default_attention_scale(head_size) / (halves_scale ? 2.0F : 1.0F),
                                .window = window};
    op::AttentionBackward back{.forward = forward,
                               .d_out = trial.input("d_out", wide),
                               .d_q = trial.output("d_q", wide, tolerance),
                               .d_k = trial.output("d_k", narrow, tolerance),
                               .d_v = trial.output("d_v", narrow, tolerance),
                               .row_dots = trial.workspace("row_dots", statistics)};
    back.d_q_sums = sums_in_d_q ? back.d_q : trial.workspace("d_q_sums", {DType::f32, tokens, wide.columns});
    trial.run(forward);
    trial.run(back);
  }
};

// One new token for each sequence.
struct CachedAttentionCase {
  DType type;
  int64_t heads;
  int64_t kv_heads;
  int64_t head_size;
  int64_t window;
  std::vector<int32_t> cache_rows;  // As CacheRows has them.

  std::string details() const {
    return fmt::format("{}, {} heads on {} of size {}, window {}, rows {}", type_name(type), heads, kv_heads,
                       head_size, window, fmt::join(cache_rows, " "));
  }

  void operator()(Trial& trial) const {
    const int64_t sequences = std::ssize(cache_rows) / 4;
    const float scale = default_attention_scale(head_size) / 2;  // A kernel must not assume the default.
    const Form wide{type, sequences, heads * head_size};
    const Form narrow{type, sequences, kv_heads * head_size};
    const Form cache{type, std::ranges::max(cache_rows) + 1, narrow.columns};
    trial.run(op::CachedAttention{trial.input("q", wide), trial.input("k", narrow), trial.input("v", narrow),
                                  trial.output("out", wide), trial.updated("keys", cache, exact),
                                  trial.updated("values", cache, exact),
                                  trial.indices("cache_rows", cache_rows), head_size, scale, window});
  }
};

// Head sizes that fill a flash kernel's tiles, or are padded to them, and groups that are split among blocks.
void add_flash_cases(CaseList& list) {
  const auto add = [&](const AttentionCase& attention, bool large) {
    list.add(attention.details(), attention, large);
  };
  constexpr DType type = DType::bf16;
  for (int64_t size = 32; size <= 256; size += 32) {
    // Three query heads in two splits.
    add({type, 6, 2, size, 0, {0, 3, 90}}, size != 32 && size != 96);
    add({type, 2, 1, size, 40, {0, 70, 71, 135}}, size != 192);
    add({type, 1, 1, size, 0, {0, 200}}, size != 256);
    add({type, 5, 1, size, 0, {0, 1, 100}}, true);
  }
  add({type, 4, 2, 256, 0, {0, 7, 20}}, false);
  add({type, 3, 1, 224, 0, {0, 86}}, false);
  add({type, 12, 2, 128, 100, {0, 190, 200}}, true);
  const AttentionCase wide{type, 2, 1, 160, 0, {0, 3, 9}};
  list.add(wide.details() + ", padded", [=](Trial& trial) { trial.perform_with_all_as(View::padded, wide); });
}

}  // namespace

void add_cached_attention_cases(CaseList& list, DType type) {
  const auto add = [&](const CachedAttentionCase& attention, bool large = false) {
    list.add(attention.details(), attention, large);
  };
  // The first two share a prompt.
  const std::vector<int32_t> rows{0, 300, 301, 302, 0, 300, 310, 343, 300, 301, 350, 357};
  for (const int64_t window : {0, 1, 7, 40, 1000}) add({type, 4, 2, 10, window, rows});
  add({type, 2, 1, 160, 0, {0, 33, 40, 45}});
  add({type, 71, 1, 8, 0, {0, 2, 2, 4}});
  const CachedAttentionCase small{type, 2, 1, 64, 0, {0, 3, 4, 6, 3, 4, 6, 7}};
  list.add_in_views(small.details(), small);
  if (type != DType::bf16) return;
  // For split-KV, the first two sequences have two splits, unless the window leaves them one.
  for (int64_t size = 32; size <= 256; size += 32) {
    add({type, 6, 2, size, 0, rows}, size != 96 && size != 256);
    for (const int64_t window : {1, 40, 256, 257}) add({type, 3, 1, size, window, rows}, size != 64);
  }
  add({type, 38, 2, 40, 0, rows});
  add({type, 2, 2, 128, 0, {0, 256, 256, 257, 0, 0, 257, 258}});
  // So long that the splits grow.
  add({type, 2, 1, 32, 0, {0, 8000, 8001, 8300}});
}

void add_attention_cases(CaseList& list, DType type) {
  const auto add = [&](const AttentionCase& attention, bool large = false) {
    list.add(attention.details(), attention, large);
  };
  const bool fp32 = type == DType::f32;
  for (const int64_t window : {0, 2, 64, 100, 300}) {
    const std::vector<int32_t> starts{0, 1, 65, 130, 137, 750};
    add({type, 1, 1, 64, window, starts}, window != 2 && (fp32 || window != 100));
    add({type, 6, 2, 10, window, starts}, true);
  }
  add({type, 4, 2, 128, 0, {0, 257, 288}}, true);
  for (const int64_t size : {64, 128, 10, 80, 160}) {
    add({type, 1, 1, size, 0, {0, 1}});
    add({type, 4, 2, size, 0, {0, 1, 2, 9, 42, 43}, fp32});
    add({type, 3, 1, size, 7, {0, 31, 65}});
  }
  for (const int64_t size : {64, 128}) {
    add({type, 1, 1, size, 0, {0, 129}}, fp32);
    add({type, 2, 1, size, 33, {0, 63, 64, 128, 193}}, fp32);
    add({type, 2, 2, size, 1000, {0, 64}});
    add({type, 2, 1, size, 0, {0, 5, 40}, false, true});
  }
  const AttentionCase small{type, 2, 1, 64, 0, {0, 3, 9}};
  list.add_in_views(small.details(), small);
  if (!fp32) add_flash_cases(list);
}

void add_matmul_cases(CaseList& list, DType type) {
  constexpr std::array<std::array<int64_t, 3>, 15> all_sizes{
      {{1, 1, 1},
       {1, 70, 33},
       {37, 1, 5},
       {9, 11, 1},
       {7, 9, 31},
       {65, 63, 17},
       {33, 64, 40},
       {8, 8, 1025},
       {3, 257, 8},
       {23, 101, 799},
       {515, 701, 7},
       {1, 70001, 3},
       {256, 256, 513},
       // Aligned, for a library's large tiles and its split sums.
       {384, 512, 128},
       {64, 128, 2048}}};
  for (const auto& sizes : all_sizes) {
    const bool large = sizes[0] * sizes[1] * sizes[2] > 100'000;
    for (const MatmulCase& matmul : matmul_variants(type, sizes)) {
      if (!large || matmul.addend != Addend::separate) list.add(matmul.details(), matmul, large);
    }
  }
  for (const MatmulCase& matmul : matmul_variants(type, {8, 24, 16})) {
    if (matmul.addend == Addend::separate) list.add_in_views(matmul.details(), matmul);
  }
}

std::vector<Case> matmul_cases(DType type, bool tf32) {
  std::vector<Case> cases;
  CaseList list(cases, "Matmul");
  // Rows are aligned, as a model's are, and tokens are odd. A library has other kernels for larger sizes.
  for (MatmulCase matmul : matmul_variants(type, {67, 72, 40})) {
    const bool weight_gradient = matmul.transpose == Transpose::a;
    if (weight_gradient) matmul.sizes = {40, 72, 67};
    matmul.tf32 = tf32 && type == DType::f32;
    // A model has a separate addend in its forward pass alone, and accumulates only in its backward pass.
    const Addend unused = matmul.transpose == Transpose::b ? Addend::out : Addend::separate;
    if (matmul.addend != unused) list.add(matmul.details(), matmul);
  }
  return cases;
}

std::vector<Case> attention_cases(DType type, int64_t heads, int64_t kv_heads, int64_t head_size,
                                  int64_t window) {
  constexpr int64_t most_heads = 8;
  const int64_t group = std::min(heads / kv_heads, most_heads);
  const int64_t groups = std::min<int64_t>(kv_heads, 2);
  const int64_t short_window = std::min<int64_t>(window, 70);
  std::vector<Case> cases;
  CaseList list(cases, "Attention");
  // The heads and the tiles are tested separately, because their costs would multiply. The second case is
  // long enough for the backward pass to split a group.
  for (const AttentionCase& attention :
       {AttentionCase{type, groups * group, groups, head_size, short_window, {0, 1, 12, 19}},
        AttentionCase{type, std::min<int64_t>(group, 2), 1, head_size, short_window, {0, 5, 6, 141}}}) {
    list.add(attention.details(), attention);
  }
  return cases;
}

std::vector<Case> cached_attention_cases(DType type, int64_t heads, int64_t kv_heads, int64_t head_size,
                                         int64_t window) {
  constexpr int64_t most_heads = 20;  // More than one block takes.
  const int64_t group = std::min(heads / kv_heads, most_heads);
  const int64_t groups = std::min<int64_t>(kv_heads, 2);
  // The first two share a prompt, and are long enough to be split.
  const std::vector<int32_t> rows{0, 270, 271, 272, 0, 270, 280, 313, 270, 271, 320, 323};
  const CachedAttentionCase attention{type, groups * group, groups, head_size, std::min<int64_t>(window, 280),
                                      rows};
  std::vector<Case> cases;
  CaseList(cases, "CachedAttention").add(attention.details(), attention);
  return cases;
}

}  // namespace zrun::check
