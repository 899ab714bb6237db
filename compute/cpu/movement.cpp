// Copies, conversions, gathers and scatters.

#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "compute/cpu/movement.cpp"
#include <hwy/foreach_target.h>

#include "compute/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace zrun::cpu::HWY_NAMESPACE {
namespace {

void convert_rows(const Tensor& in, const Tensor& out) {
  for (int64_t row = 0; row < in.rows; ++row) {
    const Row from(in, row);
    const Row to(out, row);
    for_each_vector(in.columns, [&](Lanes at) HWY_ATTR { to.store(from.load(at), at); });
  }
}

void scatter_add_columns(const op::ScatterAddRows& op, Range columns) {
  for (int64_t row = 0; row < op.in.rows; ++row) {
    const int64_t index = op.indices.row<int32_t>()[row];
    if (index == op.skipped_index) continue;
    expect(index >= 0 && index < op.table.rows, "an index inside its table");
    add_to_row(Row(op.in, row), Row(op.table, index), columns);
  }
}

int64_t current_target() { return HWY_TARGET; }

}  // namespace
}  // namespace zrun::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace zrun::cpu {

HWY_EXPORT(convert_rows);
HWY_EXPORT(scatter_add_columns);
HWY_EXPORT(current_target);

namespace {

// Calls visit(rows, columns) on blocks that cover the tensor, cutting a long vector as well as a matrix.
template <class Visit>
void for_each_block(Workers& workers, const Tensor& tensor, const Visit& visit) {
  if (tensor.rows == 1) {
    workers.for_ranges(tensor.columns, Workers::elements_per_task,
                       [&](Range part) { visit(Range{0, 1}, part); });
  } else {
    workers.for_rows(tensor, [&](Range part) { visit(part, Range{0, tensor.columns}); });
  }
}

}  // namespace

std::string_view instruction_set_name() {
  const int64_t target = HWY_DYNAMIC_DISPATCH(current_target)();
  return target == HWY_AVX3 ? "AVX-512" : hwy::TargetName(target);
}

void zero_tile(const Tensor& tile) {
  for (int64_t row = 0; row < tile.rows; ++row) {
    std::memset(tile.row<std::byte>(row), 0, tile.columns * element_bytes(tile.type));
  }
}

void convert_tile(const Tensor& in, const Tensor& out) {
  expect(in.rows == out.rows && in.columns == out.columns, "a conversion between equal shapes");
  if (in.data != out.data) HWY_DYNAMIC_DISPATCH(convert_rows)(in, out);
}

Tensor widened_tile(const Tensor& tile, size_t slot) {
  if (tile.type == DType::f32) return tile;
  const Tensor wide = scratch_tile(slot, tile.rows, tile.columns);
  convert_tile(tile, wide);
  return wide;
}

void execute(Workers& workers, const op::Zero& op) {
  for_each_block(workers, op.out, [&](Range rows, Range columns) { zero_tile(op.out.block(rows, columns)); });
}

void execute(Workers& /*workers*/, const op::Copy& op) {
  std::copy_n(op.in.data, op.in.bytes(), op.out.data);
}

void execute(Workers& workers, const op::Convert& op) {
  for_each_block(workers, op.out, [&](Range rows, Range columns) {
    convert_tile(op.in.block(rows, columns), op.out.block(rows, columns));
  });
}

void execute(Workers& workers, const op::Dequantize& op) {
  workers.for_ranges(op.out.elements(), Workers::elements_per_task, [&](Range task) {
    // A piece of this size stays in the first-level cache until it has been converted.
    for_each_chunk(task, traits_of(DType::nf4).block_elements, [&](Range part) {
      const Tensor in = op.in.slice(part);
      const Tensor out = op.out.slice(part);
      const Tensor wide = out.type == DType::f32 ? out : scratch_tile(0, 1, part.size());
      decode_floats(in.type, std::span(in.data, in.bytes()), std::span(wide.row<float>(), part.size()));
      convert_tile(wide, out);
    });
  });
}

void execute(Workers& workers, const op::AddNoise& op) {
  workers.for_rows(op.out, [&](Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const Tensor out = op.out.row_range({row, row + 1});
      const Tensor wide = widened_tile(out, 0);
      const uint64_t key = op.key_of(row);
      for (int64_t column = 0; column < out.columns; ++column) {
        wide.row<float>()[column] += op.at(key, column);
      }
      convert_tile(wide, out);
    }
  });
}

void execute(Workers& workers, const op::GatherRows& op) {
  workers.for_rows(op.out, [&](Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t index = op.indices.row<int32_t>()[row];
      convert_tile(op.table.row_range({index, index + 1}), op.out.row_range({row, row + 1}));
    }
  });
}

void execute(Workers& workers, const op::ScatterAddRows& op) {
  workers.for_ranges(op.in.columns, Workers::columns_per_task,
                     [&](Range columns) { HWY_DYNAMIC_DISPATCH(scatter_add_columns)(op, columns); });
}

}  // namespace zrun::cpu
#endif
