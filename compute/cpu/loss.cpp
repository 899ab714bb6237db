// Cross-entropy together with its gradient, at one exponential a logit.

#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "compute/cpu/loss.cpp"
#include <hwy/foreach_target.h>

#include "compute/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace zrun::cpu::HWY_NAMESPACE {
namespace {

void cross_entropy_rows(const op::CrossEntropy& op, Range rows) {
  const Range vocabulary{0, op.logits.columns};
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t target = op.targets.row<int32_t>()[row];
    expect(target >= 0 && target < vocabulary.end, "a target inside the vocabulary");
    const Row logits(op.logits, row);
    float& at_target = op.logits.row<float>(row)[target];
    const float largest = largest_of(logits, vocabulary, std::numeric_limits<float>::lowest());
    const float shortfall = largest - at_target;
    const float sum = exponentiate(logits, vocabulary, largest);
    op.losses.row<float>()[row] = std::log(sum) + shortfall;
    if (!op.d_logits) continue;
    at_target -= sum;  // Dividing by the sum then gives softmax minus one-hot.
    scale_row(logits, op.scale / sum, Row(op.d_logits, row), vocabulary.end);
  }
}

}  // namespace
}  // namespace zrun::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace zrun::cpu {

HWY_EXPORT(cross_entropy_rows);

void execute(Workers& workers, const op::CrossEntropy& op) {
  workers.for_rows(op.logits, [&](Range rows) { HWY_DYNAMIC_DISPATCH(cross_entropy_rows)(op, rows); });
}

}  // namespace zrun::cpu
#endif
