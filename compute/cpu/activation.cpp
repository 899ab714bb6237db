// Element-wise operations on activations: SwiGLU, the rotary embedding, scaling and dropout.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "compute/cpu/activation.cpp"
#include <hwy/foreach_target.h>

#include "compute/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace zrun::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE Vector sigmoid(Vector x) { return splat(1) / (splat(1) + exponential(hn::Neg(x))); }

void swiglu_rows(const op::SwiGlu& op, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Row gate(op.gate, row);
    const Row up(op.up, row);
    const Row out(op.out, row);
    for_each_vector(op.out.columns, [&](Lanes at) HWY_ATTR {
      const Vector x = gate.load(at);
      out.store(x * sigmoid(x) * up.load(at), at);
    });
  }
}

void swiglu_backward_rows(const op::SwiGluBackward& op, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Row gate(op.gate, row);
    const Row up(op.up, row);
    const Row d_out(op.d_out, row);
    for_each_vector(op.d_out.columns, [&](Lanes at) HWY_ATTR {
      const Vector x = gate.load(at);
      const Vector factor = up.load(at);
      const Vector gradient = d_out.load(at);
      const Vector share = sigmoid(x);
      const Vector silu = x * share;
      gate.store(gradient * factor * hn::MulAdd(silu, splat(1) - share, share), at);
      up.store(gradient * silu, at);
      d_out.store(silu * factor, at);
    });
  }
}

void scale_rows(const op::Scale& op, Range rows) {
  const Tensor kept = scratch_tile(0, 1, op.in.columns);
  const DropoutMask mask = op.mask;
  const bool drops = mask.dropped_levels > 0;
  const bool adds = static_cast<bool>(op.addend);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    if (drops) {
      const uint64_t key = mask.key_of(row);
      auto* flags = kept.row<float>();
      for (int64_t column = 0; column < kept.columns; ++column) {
        flags[column] = mask.keeps(key, column) ? 1 : 0;
      }
    }
    const Row in(op.in, row);
    const Row addend(op.addend, row);
    const Row out(op.out, row);
    for_each_vector(op.in.columns, [&](Lanes at) HWY_ATTR {
      Vector value = in.load(at) * splat(op.factor);
      if (drops) value = hn::IfThenElseZero(Row(kept).load(at) > hn::Zero(floats), value);
      out.store(value + addend.load_or_zero(adds, at), at);
    });
  }
}

void rotate_rows(const op::Rope& op, Range rows) {
  const int64_t half = op.table.columns / 2;
  const Vector direction = splat(op.inverse ? -1 : 1);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t position = op.positions.row<int32_t>()[row];
    expect(position >= 0 && position < op.table.rows, "a position inside the rope table");
    const Row angles(op.table, position);
    const Row x(op.x, row);
    for (int64_t head = 0; head < op.x.columns; head += op.head_size) {
      for_each_vector(half, [&](Lanes at) HWY_ATTR {
        const Lanes low{head + at.first, at.count};
        const Lanes high{low.first + half, at.count};
        const Vector cosine = angles.load(at);
        const Vector sine = angles.load({at.first + half, at.count}) * direction;
        const Vector first = x.load(low);
        const Vector second = x.load(high);
        x.store(hn::NegMulAdd(second, sine, first * cosine), low);
        x.store(hn::MulAdd(first, sine, second * cosine), high);
      });
    }
  }
}

}  // namespace
}  // namespace zrun::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace zrun::cpu {

HWY_EXPORT(swiglu_rows);
HWY_EXPORT(swiglu_backward_rows);
HWY_EXPORT(scale_rows);
HWY_EXPORT(rotate_rows);

void execute(Workers& workers, const op::Scale& op) {
  workers.for_rows(op.in, [&](Range rows) { HWY_DYNAMIC_DISPATCH(scale_rows)(op, rows); });
}

void execute(Workers& workers, const op::SwiGlu& op) {
  workers.for_rows(op.out, [&](Range rows) { HWY_DYNAMIC_DISPATCH(swiglu_rows)(op, rows); });
}

void execute(Workers& workers, const op::SwiGluBackward& op) {
  workers.for_rows(op.d_out, [&](Range rows) { HWY_DYNAMIC_DISPATCH(swiglu_backward_rows)(op, rows); });
}

void execute(Workers& workers, const op::Rope& op) {
  workers.for_rows(op.x, [&](Range rows) { HWY_DYNAMIC_DISPATCH(rotate_rows)(op, rows); });
  if (op.column_sums) execute(workers, op::SumColumns{op.x, op.column_sums, op.accumulate_sums});
}

}  // namespace zrun::cpu
#endif
