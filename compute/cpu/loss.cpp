// Cross-entropy with its gradient, and token sampling. Both take one exponential for each logit.

#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "compute/cpu/loss.cpp"
#include <hwy/foreach_target.h>

#include "compute/cpu/simd-inl.h"
#include "compute/token_draw.h"

HWY_BEFORE_NAMESPACE();
namespace zrun::cpu::HWY_NAMESPACE {
namespace {

void cross_entropy_rows(const op::CrossEntropy& op, Range rows) {
  const Range vocabulary{0, op.logits.columns};
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t target = op.targets.row<int32_t>()[row];
    expect(target >= 0 && target < vocabulary.end, "a target inside the vocabulary");
    const Tensor wide = widened_tile(op.logits.row_range({row, row + 1}), 0);
    const Row logits(wide);
    float& at_target = wide.row<float>()[target];
    const float largest = largest_of(logits, vocabulary, std::numeric_limits<float>::lowest());
    const float shortfall = largest - at_target;
    const float sum = exponentiate(logits, vocabulary, largest);
    op.losses.row<float>()[row] = std::log(sum) + shortfall;
    if (!op.d_logits) continue;
    at_target -= sum;  // Dividing by the sum then gives softmax minus one-hot.
    const float scale = op.weights ? op.scale * op.weights.row<float>()[row] : op.scale;
    scale_row(logits, scale / sum, Row(op.d_logits, row), vocabulary.end);
  }
}

// Sums in blocks, because a single fp32 sum would lose the many small weights that follow a large one.
double add_weights(Row weights, TokenSum wanted) {
  constexpr int64_t block_columns = 256;
  double total = 0;
  for_each_chunk({0, wanted.end}, block_columns, [&](Range block) HWY_ATTR {
    Vector sum = hn::Zero(floats);
    for_each_vector(block, [&](Lanes at) HWY_ATTR {
      const Vector weight = weights.load(at);
      const Vector term = wanted.counts ? fill_unused(splat(1), at, hn::Zero(floats)) : weight;
      sum += hn::IfThenZeroElse(weight < splat(wanted.least), term);
    });
    total += hn::ReduceSum(floats, sum);
  });
  return total;
}

void draw_rows(const op::DrawTokens& op, Range rows) {
  const Range vocabulary{0, op.logits.columns};
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Row logits(op.logits, row);
    const float largest = largest_of(logits, vocabulary, std::numeric_limits<float>::lowest());
    for_each_vector(vocabulary, [&](Lanes at) HWY_ATTR {
      logits.store(exponential((logits.load(at) - splat(largest)) * splat(op.filter.sharpness)), at);
    });
    op.tokens.row<int32_t>()[row] =
        draw_token(vocabulary.end, op.filter, op.draws.row<int32_t>()[row],
                   [&](TokenSum sum) HWY_ATTR { return add_weights(logits, sum); });
  }
}

}  // namespace
}  // namespace zrun::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace zrun::cpu {

HWY_EXPORT(cross_entropy_rows);
HWY_EXPORT(draw_rows);

void execute(Workers& workers, const op::CrossEntropy& op) {
  workers.for_rows(op.logits, [&](Range rows) { HWY_DYNAMIC_DISPATCH(cross_entropy_rows)(op, rows); });
}

void execute(Workers& workers, const op::DrawTokens& op) {
  workers.for_rows(op.logits, [&](Range rows) { HWY_DYNAMIC_DISPATCH(draw_rows)(op, rows); });
}

}  // namespace zrun::cpu
#endif
