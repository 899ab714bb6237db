// Matmul. The result is cut into tiles by its shape, and oneDNN computes each on one thread;
// oneDNN's own threading would make the order of sums depend on the number of threads.

#include <array>
#include <dnnl.hpp>
#include <map>

#include "compute/cpu/kernels.h"

namespace zrun::cpu {
namespace {

enum Slot : size_t { a_slot, b_slot, sum_slot, term_slot };

struct TileShape {
  int64_t rows;
  int64_t columns;
};

// Large tiles repack their inputs less often; at least two let a second thread help with mid-sized matmuls.
TileShape choose_tiles(int64_t rows, int64_t columns) {
  constexpr int64_t largest_tile = 256 * kibi;
  constexpr int64_t smallest_cut_result = 64 * kibi;
  constexpr int64_t edge_multiple = 64;
  const int64_t area = rows * columns;
  const int64_t limit = area < smallest_cut_result ? area : std::min(largest_tile, area - 1);
  TileShape tile{rows, columns};
  while (tile.rows * tile.columns > limit) {
    int64_t& longer = tile.rows > tile.columns ? tile.rows : tile.columns;
    longer = round_up(ceil_div(longer, 2), edge_multiple);
  }
  return tile;
}

// The part of an operand that is [rows, columns] once it is transposed as asked.
Tensor operand_block(const Tensor& operand, bool transposed, Range rows, Range columns) {
  return operand.block(transposed ? columns : rows, transposed ? rows : columns);
}

int64_t depth_of(const Tensor& a, Transpose transpose) {
  return transpose == Transpose::a ? a.rows : a.columns;
}

op::Matmul part_of(const op::Matmul& op, Range rows, Range columns, Range depth) {
  return {.a = operand_block(op.a, op.transpose == Transpose::a, rows, depth),
          .b = operand_block(op.b, op.transpose == Transpose::b, depth, columns),
          .out = op.out.block(rows, columns),
          .transpose = op.transpose,
          .addend = op.addend ? op.addend.block(rows, columns) : Tensor{},
          .alpha = op.alpha,
          .bias = op.bias ? op.bias.slice(columns) : Tensor{}};
}

// sum = sum * factor + terms, where `terms` is absent, one row for all rows, or as large as the fp32 `sum`.
void scale_and_add(const Tensor& sum, float factor, const Tensor& terms) {
  const Tensor wide = terms ? widened_tile(terms, term_slot) : Tensor{};
  for (int64_t row = 0; row < sum.rows; ++row) {
    const std::span values(sum.row<float>(row), sum.columns);
    if (factor != 1) {
      for (float& value : values) value *= factor;
    }
    if (!wide) continue;
    const float* added = wide.row<float>(wide.rows == 1 ? 0 : row);
#pragma omp simd
    for (size_t column = 0; column < values.size(); ++column) values[column] += added[column];
  }
}

// For tiles of this size sgemm reads its operands in place. Walking down rows that lie a multiple of 1 KiB
// apart then uses only a few cache sets, which halves its speed on AVX2.
bool needs_copy(const Tensor& operand, bool read_down_rows) {
  constexpr int64_t aliasing_stride = 256;
  return operand.type != DType::f32 || (read_down_rows && operand.stride % aliasing_stride == 0);
}

// An fp32 copy whose rows lie an odd number of cache lines apart.
Tensor staggered_copy(const Tensor& operand, size_t slot) {
  constexpr int64_t line_elements = 16;
  const int64_t stride = round_up(operand.columns, line_elements) | line_elements;
  const Tensor copy = scratch_tile(slot, operand.rows, stride).block({0, operand.rows}, {0, operand.columns});
  convert_tile(operand, copy);
  return copy;
}

void multiply_with_sgemm(const op::Matmul& op) {
  // Copies of this depth stay in the cache until sgemm has used them.
  constexpr int64_t block_depth = 512;
  const bool copies_a = needs_copy(op.a, op.transpose == Transpose::a);
  const bool copies_b = needs_copy(op.b, op.transpose != Transpose::b);
  const Tensor sum = op.out.type == DType::f32 ? op.out : scratch_tile(sum_slot, op.out.rows, op.out.columns);
  if (op.addend) convert_tile(op.addend, sum);
  const int64_t depth = depth_of(op.a, op.transpose);
  const int64_t step = copies_a || copies_b ? ceil_div(depth, ceil_div(depth, block_depth)) : depth;
  for_each_chunk({0, depth}, step, [&](Range block) {
    const op::Matmul part = part_of(op, {0, sum.rows}, {0, sum.columns}, block);
    multiply_tiles(copies_a ? staggered_copy(part.a, a_slot) : part.a,
                   copies_b ? staggered_copy(part.b, b_slot) : part.b, sum, op.transpose, op.alpha,
                   op.addend || block.begin > 0);
  });
  if (op.bias) scale_and_add(sum, 1, op.bias);
  convert_tile(sum, op.out);
}

// One thread's oneDNN primitives, which are compiled for each shape.
class Bf16Multiplier {
 public:
  void multiply(const op::Matmul& op) {
    if (op.alpha == 1 && !op.bias) return run_primitive(op);
    // The product stays in fp32 until all terms are added, so that the result is rounded only once.
    const Tensor sum = scratch_tile(a_slot, op.out.rows, op.out.columns);
    run_primitive({op.a, op.b, sum, op.transpose});
    scale_and_add(sum, op.alpha, op.bias);
    if (op.addend) scale_and_add(sum, 1, op.addend);
    convert_tile(sum, op.out);
  }

 private:
  void run_primitive(const op::Matmul& op) {
    if (op.addend) convert_tile(op.addend, op.out);
    const Plan& plan = plan_for(op);
    plan.arguments.at(DNNL_ARG_SRC).set_data_handle(op.a.data);
    plan.arguments.at(DNNL_ARG_WEIGHTS).set_data_handle(op.b.data);
    plan.arguments.at(DNNL_ARG_DST).set_data_handle(op.out.data);
    const Tensor workspace = scratch_tile(sum_slot, 1, ceil_div(plan.workspace_bytes, sizeof(float)));
    plan.arguments.at(DNNL_ARG_SCRATCHPAD).set_data_handle(workspace.data);
    plan.primitive.execute(stream_, plan.arguments);
    stream_.wait();
  }

  struct Plan {
    dnnl::matmul primitive;
    std::unordered_map<int, dnnl::memory> arguments;
    int64_t workspace_bytes;
  };

  static dnnl::memory::desc describe(const Tensor& tensor, bool transposed) {
    const auto type =
        tensor.type == DType::bf16 ? dnnl::memory::data_type::bf16 : dnnl::memory::data_type::f32;
    if (transposed) return {{tensor.columns, tensor.rows}, type, {1, tensor.stride}};
    return {{tensor.rows, tensor.columns}, type, {tensor.stride, 1}};
  }

  const Plan& plan_for(const op::Matmul& op) {
    const Key key{op.out.rows,       op.out.columns,
                  op.a.rows,         op.a.columns,
                  op.a.stride,       op.b.stride,
                  op.out.stride,     element_bytes(op.out.type),
                  op.addend ? 1 : 0, static_cast<int64_t>(op.transpose)};
    if (const auto known = plans_.find(key); known != plans_.end()) return known->second;
    // Samples of many lengths produce many shapes.
    constexpr size_t most_plans = 1024;
    if (plans_.size() == most_plans) plans_.clear();
    return plans_.emplace(key, make_plan(op)).first->second;
  }

  Plan make_plan(const op::Matmul& op) const {
    dnnl::primitive_attr attributes;
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    if (op.addend) {
      dnnl::post_ops add_to_out;
      add_to_out.append_sum();
      attributes.set_post_ops(add_to_out);
    }
    const dnnl::matmul::primitive_desc choice(engine_, describe(op.a, op.transpose == Transpose::a),
                                              describe(op.b, op.transpose == Transpose::b),
                                              describe(op.out, false), attributes);
    const auto unbound = [&](const dnnl::memory::desc& layout) {
      return dnnl::memory(layout, engine_, nullptr);
    };
    return {.primitive = dnnl::matmul(choice),
            .arguments = {{DNNL_ARG_SRC, unbound(choice.src_desc())},
                          {DNNL_ARG_WEIGHTS, unbound(choice.weights_desc())},
                          {DNNL_ARG_DST, unbound(choice.dst_desc())},
                          {DNNL_ARG_SCRATCHPAD, unbound(choice.scratchpad_desc())}},
            .workspace_bytes = static_cast<int64_t>(choice.scratchpad_desc().get_size())};
  }

  using Key = std::array<int64_t, 10>;
  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
  std::map<Key, Plan> plans_;
};

}  // namespace

void multiply_tiles(const Tensor& a, const Tensor& b, const Tensor& out, Transpose transpose, float scale,
                    bool accumulate) {
  const dnnl_status_t status =
      dnnl_sgemm(transpose == Transpose::a ? 'T' : 'N', transpose == Transpose::b ? 'T' : 'N', out.rows,
                 out.columns, depth_of(a, transpose), scale, a.row<float>(), a.stride, b.row<float>(),
                 b.stride, accumulate ? 1 : 0, out.row<float>(), out.stride);
  if (status != dnnl_success) {
    throw SystemError("oneDNN's sgemm failed with status {}", static_cast<int>(status));
  }
}

void execute(Workers& workers, const op::Matmul& op) {
  const int64_t depth = depth_of(op.a, op.transpose);
  expect(depth > 0 && op.out.elements() > 0 && op.a.type == op.b.type &&
             op.a.elements() == op.out.rows * depth && op.b.elements() == depth * op.out.columns,
         "operands of one type whose shapes agree");
  const TileShape tile = choose_tiles(op.out.rows, op.out.columns);
  const int64_t tiles_down = ceil_div(op.out.rows, tile.rows);
  workers.for_each(tiles_down * ceil_div(op.out.columns, tile.columns), [&](int64_t index) {
    const Range rows = Range{0, tile.rows}.shifted(index % tiles_down * tile.rows).overlap({0, op.out.rows});
    const Range columns =
        Range{0, tile.columns}.shifted(index / tiles_down * tile.columns).overlap({0, op.out.columns});
    const op::Matmul part = part_of(op, rows, columns, {0, depth});
    if (op.a.type == DType::bf16 && workers.native_bf16()) {
      thread_local Bf16Multiplier multiplier;
      multiplier.multiply(part);
    } else {
      multiply_with_sgemm(part);
    }
  });
}

}  // namespace zrun::cpu
