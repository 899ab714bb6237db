#pragma once

#include <span>
#include <vector>

#include "core/numbers.h"

namespace zrun {

// Samples laid end to end. There is no padding, so short samples cost no more than their length.
struct MicroBatch {
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;
  std::vector<int32_t> sample_starts{0};  // And the end of the last.
  std::vector<int32_t> target_rows;       // The tokens whose successor is trained...
  std::vector<int32_t> targets;           // ...and the label of that successor.
  std::vector<float> target_weights;      // Optional: a factor on each target's loss.

  // Labels are not shifted, and a negative one is no target.
  void add_sample(std::span<const int32_t> sample_tokens, std::span<const int32_t> labels);
  bool empty() const { return tokens.empty(); }
};

}  // namespace zrun
