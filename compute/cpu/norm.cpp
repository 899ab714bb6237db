// RMSNorm, forward and backward.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "compute/cpu/norm.cpp"
#include <hwy/foreach_target.h>

#include "compute/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace zrun::cpu::HWY_NAMESPACE {
namespace {

void normalize_rows(const op::RmsNorm& op, Range rows) {
  const int64_t width = op.x.columns;
  const Row weight(op.weight);
  const bool adds = static_cast<bool>(op.addend);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Row x(op.x, row);
    const Row addend(op.addend, row);
    const Row out(op.out, row);
    const float inverse_rms = 1 / std::sqrt((dot(x, x, width) / static_cast<float>(width)) + op.epsilon);
    op.inverse_rms.row<float>()[row] = inverse_rms;
    for_each_vector(width, [&](Lanes at) HWY_ATTR {
      out.store(hn::MulAdd(x.load(at) * splat(inverse_rms), weight.load(at), addend.load_or_zero(adds, at)),
                at);
    });
  }
}

void weight_gradient_columns(const op::RmsNormBackward& op, Range columns) {
  if (!op.accumulate_d_weight) zero_tile(op.d_weight.slice(columns));
  const Row d_weight(op.d_weight);
  for (int64_t row = 0; row < op.x.rows; ++row) {
    const Row x(op.x, row);
    const Row d_out(op.d_out, row);
    const Vector inverse_rms = splat(op.inverse_rms.row<float>()[row]);
    for_each_vector(columns, [&](Lanes at) HWY_ATTR {
      d_weight.store(hn::MulAdd(x.load(at) * inverse_rms, d_out.load(at), d_weight.load(at)), at);
    });
  }
}

// With g = d_out * weight and r = 1 / rms: d_x = r g - r^3 x mean(g x).
void input_gradient_rows(const op::RmsNormBackward& op, Range rows) {
  const int64_t width = op.x.columns;
  const Row weight(op.weight);
  const bool accumulate = op.accumulate_d_x;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Row x(op.x, row);
    const Row d_out(op.d_out, row);
    const Row d_x(op.d_x, row);
    Vector sum = hn::Zero(floats);
    for_each_vector(width, [&](Lanes at) HWY_ATTR {
      sum = hn::MulAdd(d_out.load(at) * weight.load(at), x.load(at), sum);
    });
    const float r = op.inverse_rms.row<float>()[row];
    const Vector projection = splat(hn::ReduceSum(floats, sum) / static_cast<float>(width) * r * r);
    for_each_vector(width, [&](Lanes at) HWY_ATTR {
      const Vector centred = hn::NegMulAdd(x.load(at), projection, d_out.load(at) * weight.load(at));
      d_x.store(hn::MulAdd(centred, splat(r), d_x.load_or_zero(accumulate, at)), at);
    });
  }
}

}  // namespace
}  // namespace zrun::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace zrun::cpu {

HWY_EXPORT(normalize_rows);
HWY_EXPORT(weight_gradient_columns);
HWY_EXPORT(input_gradient_rows);

void execute(Workers& workers, const op::RmsNorm& op) {
  workers.for_rows(op.x, [&](Range rows) { HWY_DYNAMIC_DISPATCH(normalize_rows)(op, rows); });
}

void execute(Workers& workers, const op::RmsNormBackward& op) {
  // d_weight comes first, because d_x may overwrite d_out.
  if (op.d_weight) {
    workers.for_ranges(op.x.columns, Workers::columns_per_task,
                       [&](Range columns) { HWY_DYNAMIC_DISPATCH(weight_gradient_columns)(op, columns); });
  }
  workers.for_rows(op.x, [&](Range rows) { HWY_DYNAMIC_DISPATCH(input_gradient_rows)(op, rows); });
}

}  // namespace zrun::cpu
#endif
