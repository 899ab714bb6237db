#pragma once

#include <span>
#include <vector>

#include "core/numbers.h"
#include "data/finding.h"

namespace zrun {

constexpr int32_t ignored_label = -100;

struct TokenCounts {
  int64_t total = 0;
  int64_t trainable = 0;  // Labels other than -100.
  int64_t targets = 0;    // Trainable labels that are predicted, which excludes a sample's first.

  void operator+=(const TokenCounts& other) {
    total += other.total;
    trainable += other.trainable;
    targets += other.targets;
  }
};

// Labels are not shifted: the first is never a target.
struct Sample {
  std::span<const int32_t> tokens;
  std::span<const int32_t> labels;

  int64_t targets() const {
    return labels.empty()
               ? 0
               : std::ranges::count_if(labels.subspan(1), [](int32_t label) { return label >= 0; });
  }
};

// One tokenized row of a dataset, before sequence_len is applied.
struct EncodedRow {
  std::vector<int32_t> tokens;
  std::vector<int32_t> labels;  // Empty if every token is trained.
  Findings findings;
  std::string error = {};  // If the row is invalid, its location and the reason.
};

}  // namespace zrun
