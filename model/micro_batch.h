#pragma once

#include <span>
#include <vector>

#include "core/error.h"
#include "core/numbers.h"

namespace zrun {

// Samples laid end to end. There is no padding, so short samples cost no more than their length.
struct MicroBatch {
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;
  std::vector<int32_t> sample_starts{0};  // As cu_seqlens: it ends with the total number of tokens.
  std::vector<int32_t> target_rows;       // The indices of the tokens whose next token is trained.
  std::vector<int32_t> targets;           // The labels of those next tokens.
  std::vector<float> target_weights;      // Optional: a factor on each target's loss.

  // Labels are not shifted, as in transformers. A negative label is ignored.
  void add_sample(std::span<const int32_t> sample_tokens, std::span<const int32_t> labels) {
    expect(sample_tokens.size() == labels.size(), "a label for each token");
    for (size_t position = 0; position < labels.size(); ++position) {
      if (position + 1 < labels.size() && labels[position + 1] >= 0) {
        target_rows.push_back(static_cast<int32_t>(tokens.size()));
        targets.push_back(labels[position + 1]);
      }
      tokens.push_back(sample_tokens[position]);
      positions.push_back(static_cast<int32_t>(position));
    }
    sample_starts.push_back(static_cast<int32_t>(tokens.size()));
  }
  bool empty() const { return tokens.empty(); }
};

}  // namespace zrun
