// The cases of the operations that have a fast kernel and a plain one: matrix products and attention.

#include <fmt/ranges.h>

#include "compute/check/case_list.h"

namespace zrun::check {
namespace {

constexpr std::array transposes{Transpose::neither, Transpose::a, Transpose::b};

enum class Addend { none, out, separate };
constexpr std::array addends{Addend::none, Addend::out, Addend::separate};

struct Product {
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
    op::Matmul product{
        .a = trial.input("a", transpose == Transpose::a ? Form{type, depth, rows} : Form{type, rows, depth}),
        .b = trial.input("b",
                         transpose == Transpose::b ? Form{type, columns, depth} : Form{type, depth, columns}),
        .out = addend == Addend::out ? trial.updated("out", out, tolerance)
                                     : trial.output("out", out, tolerance),
        .transpose = transpose};
    if (addend != Addend::none) {
      product.addend = addend == Addend::out ? product.out : trial.input("addend", out);
    }
    trial.run(product);
  }
};

// Every output type, transpose and addend.
std::vector<Product> products_of(DType type, std::array<int64_t, 3> sizes) {
  std::vector<Product> products;
  for (const DType out_type : float_types) {
    if (out_type == DType::bf16 && type == DType::f32) continue;
    for (const Transpose transpose : transposes) {
      for (const Addend addend : addends) products.push_back({type, out_type, sizes, transpose, addend});
    }
  }
  return products;
}

// Forward, then backward.
struct Attending {
  DType type;
  int64_t heads;
  int64_t kv_heads;
  int64_t head_size;
  int64_t window;
  std::vector<int32_t> starts;
  bool sums_in_d_q = false;

  std::string details() const {
    return fmt::format("{}, {} heads on {} of size {}, window {}, samples at {}{}", type_name(type), heads,
                       kv_heads, head_size, window, fmt::join(starts, " "),
                       sums_in_d_q ? ", sums in d_q" : "");
  }

  void operator()(Trial& trial) const {
    const int64_t tokens = starts.back();
    const Form wide{type, tokens, heads * head_size};
    const Form narrow{type, tokens, kv_heads * head_size};
    const Form statistics{DType::f32, heads, tokens};
    // In bf16 the backward pass starts from a rounded `out`, and tensor cores take rounded probabilities. An
    // element's error so follows the largest terms of its sum, which are far above the tensor's typical size.
    const Tolerance tolerance{tolerance_of(type).relative, 16};
    // Sharp scores try the running maximum. But their gradients nearly cancel, and it takes many tokens to
    // average out what rounding then does.
    const std::vector<float> queries =
        trial.bench().random_values(tokens * wide.columns, tokens > 256 ? 2 : 1);
    const op::Attention forward{.q = trial.input("q", wide, queries),
                                .k = trial.input("k", narrow),
                                .v = trial.input("v", narrow),
                                .out = trial.output("out", wide, tolerance),
                                .log_sums = trial.output("log_sums", statistics),
                                .sample_starts = trial.indices("sample_starts", starts),
                                .head_size = head_size,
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
struct AttendingToCache {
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
    const Form wide{type, sequences, heads * head_size};
    const Form narrow{type, sequences, kv_heads * head_size};
    const Form cache{type, std::ranges::max(cache_rows) + 1, narrow.columns};
    trial.run(op::CachedAttention{trial.input("q", wide), trial.input("k", narrow), trial.input("v", narrow),
                                  trial.output("out", wide), trial.updated("keys", cache, exact),
                                  trial.updated("values", cache, exact),
                                  trial.indices("cache_rows", cache_rows), head_size, window});
  }
};

void add_cached_attention_cases_of(DType type, CaseList& list) {
  const auto add = [&](const AttendingToCache& attending) { list.add(attending.details(), attending); };
  // The first two share a prompt.
  const std::vector<int32_t> rows{0, 300, 301, 302, 0, 300, 310, 343, 300, 301, 350, 357};
  for (const int64_t window : {0, 1, 7, 40, 1000}) add({type, 4, 2, 10, window, rows});
  add({type, 2, 1, 160, 0, {0, 33, 40, 45}});
  add({type, 71, 1, 8, 0, {0, 2, 2, 4}});
  const AttendingToCache small{type, 2, 1, 64, 0, {0, 3, 4, 6, 3, 4, 6, 7}};
  list.add_in_views(small.details(), small);
}

void add_attention_cases_of(DType type, CaseList& list) {
  const auto add = [&](const Attending& attending, bool large = false) {
    list.add(attending.details(), attending, large);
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
  }
  const Attending small{type, 2, 1, 64, 0, {0, 3, 9}};
  list.add_in_views(small.details(), small);
}

}  // namespace

void add_matmul_cases(std::vector<Case>& cases) {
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
  CaseList list(cases, "Matmul");
  for (const DType type : float_types) {
    for (const auto& sizes : all_sizes) {
      const bool large = sizes[0] * sizes[1] * sizes[2] > 100'000;
      for (const Product& product : products_of(type, sizes)) {
        if (!large || product.addend != Addend::separate) list.add(product.details(), product, large);
      }
    }
    for (const Product& product : products_of(type, {8, 24, 16})) {
      if (product.addend == Addend::separate) list.add_in_views(product.details(), product);
    }
  }
}

void add_attention_cases(std::vector<Case>& cases) {
  CaseList list(cases, "Attention");
  for (const DType type : float_types) add_attention_cases_of(type, list);
  CaseList cached(cases, "CachedAttention");
  for (const DType type : float_types) add_cached_attention_cases_of(type, cached);
}

std::vector<Case> matmul_cases(DType type, bool tf32) {
  std::vector<Case> cases;
  CaseList list(cases, "Matmul");
  // Rows are aligned, as a model's are, and tokens are odd. A library has other kernels for larger sizes.
  for (Product product : products_of(type, {67, 72, 40})) {
    const bool weight_gradient = product.transpose == Transpose::a;
    if (weight_gradient) product.sizes = {40, 72, 67};
    product.tf32 = tf32 && type == DType::f32;
    // A model has a separate addend in its forward pass alone, and accumulates only in its backward pass.
    const Addend unused = product.transpose == Transpose::b ? Addend::out : Addend::separate;
    if (product.addend != unused) list.add(product.details(), product);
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
  // The heads and the tiles are tried apart, because their costs would multiply.
  for (const Attending& attending :
       {Attending{type, groups * group, groups, head_size, short_window, {0, 1, 12, 19}},
        Attending{type, 1, 1, head_size, short_window, {0, 5, 6, 141}}}) {
    list.add(attending.details(), attending);
  }
  return cases;
}

}  // namespace zrun::check
