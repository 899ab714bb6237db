// The conformance cases of a matmul's alpha and bias.

#include <fmt/ranges.h>

#include "compute/check/case_list.h"

namespace zrun::check {
namespace {

struct EpilogueCase {
  DType type;
  DType out_type;
  std::array<int64_t, 3> sizes;  // Rows, columns and depth.
  Transpose transpose;
  float alpha;
  std::optional<DType> bias_type;
  bool accumulate;

  std::string details() const {
    return fmt::format("{} into {}, {}, transpose {}, alpha {}, bias {}{}", type_name(type),
                       type_name(out_type), fmt::join(sizes, " x "), static_cast<int>(transpose), alpha,
                       bias_type ? type_name(*bias_type) : "absent", accumulate ? ", added to out" : "");
  }

  void operator()(Trial& trial) const {
    const auto [rows, columns, depth] = sizes;
    const Form form{out_type, rows, columns};
    // Without a bias epilogue the product is rounded before the bias is added.
    const Tolerance tolerance{tolerance_of(out_type).relative, 4};
    const Tensor out =
        accumulate ? trial.updated("out", form, tolerance) : trial.output("out", form, tolerance);
    trial.run(op::Matmul{
        .a = trial.input("a", transpose == Transpose::a ? Form{type, depth, rows} : Form{type, rows, depth}),
        .b = trial.input("b",
                         transpose == Transpose::b ? Form{type, columns, depth} : Form{type, depth, columns}),
        .out = out,
        .transpose = transpose,
        .addend = accumulate ? out : Tensor{},
        .alpha = alpha,
        .bias = bias_type ? trial.input("bias", {*bias_type, 1, columns}) : Tensor{}});
  }
};

}  // namespace

void add_epilogue_cases(CaseList& list, DType type) {
  const auto add = [&](const EpilogueCase& matmul, bool large = false) {
    list.add(matmul.details(), matmul, large);
  };
  for (const DType out_type : float_types) {
    if (out_type == DType::bf16 && type == DType::f32) continue;
    for (const bool accumulate : {false, true}) {
      for (const Transpose transpose : {Transpose::neither, Transpose::a, Transpose::b}) {
        add({type, out_type, {33, 64, 40}, transpose, 2, {}, accumulate});
        add({type, out_type, {7, 9, 31}, transpose, -0.3F, {}, accumulate});
        add({type, out_type, {9, 24, 16}, transpose, 0.7F, out_type, accumulate});
      }
      for (const DType bias_type : float_types) {
        add({type, out_type, {1, 1, 1}, Transpose::b, 1, bias_type, accumulate});
        add({type, out_type, {37, 70, 5}, Transpose::b, 1, bias_type, accumulate});
      }
      add({type, out_type, {515, 701, 7}, Transpose::b, 0.7F, type, accumulate}, true);
      add({type, out_type, {384, 512, 128}, Transpose::b, 1, type, accumulate}, true);
    }
    const EpilogueCase small{type, out_type, {8, 24, 16}, Transpose::b, 0.7F, out_type, true};
    list.add_in_views(small.details(), small);
  }
}

}  // namespace zrun::check
