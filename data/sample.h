#pragma once

#include <span>
#include <vector>

#include "core/numbers.h"

namespace zrun {

constexpr int32_t ignored_label = -100;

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

// Whether the trained turns of chats end in a token that tells a model to stop.
struct TurnEnds {
  int64_t terminated = 0;
  int64_t open = 0;           // The assistant's turns that do not.
  int64_t first_closer = -1;  // The token that follows the first of those, if any does.

  void add(const TurnEnds& later) {
    terminated += later.terminated;
    if (open == 0) first_closer = later.first_closer;
    open += later.open;
  }
};

// What one row of a dataset gives, before sequence_len is applied.
struct EncodedRow {
  std::vector<int32_t> tokens;
  std::vector<int32_t> labels;  // None if every token is trained.
  TurnEnds ends;
};

struct RowCounts {
  int64_t too_long = 0;
  int64_t without_target = 0;
  int64_t truncated = 0;
  int64_t targets = 0;
  TurnEnds ends;
};

}  // namespace zrun
