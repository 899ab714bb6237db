#pragma once

#include <span>
#include <vector>

#include "core/numbers.h"

namespace zrun {

constexpr int32_t ignored_label = -100;

struct TokenCounts {
  int64_t total = 0;
  int64_t trainable = 0;  // Labels other than -100.
  int64_t targets = 0;    // Those of them that are predicted, which a row's first is not.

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

// What became of the turns of chats.
struct ChatCounts {
  int64_t terminated = 0;     // Trained turns that end in a token which tells a model to stop.
  int64_t open = 0;           // The assistant's that do not.
  int64_t first_closer = -1;  // The token that follows the first of those, if any does.
  int64_t empty = 0;          // Trained turns of which nothing is rendered.
  int64_t flagged = 0;
  int64_t rows_without_their_calls = 0;

  void add(const ChatCounts& later) {
    if (open == 0) first_closer = later.first_closer;
    terminated += later.terminated;
    open += later.open;
    empty += later.empty;
    flagged += later.flagged;
    rows_without_their_calls += later.rows_without_their_calls;
  }
};

// What one row of a dataset gives, before sequence_len is applied.
struct EncodedRow {
  std::vector<int32_t> tokens;
  std::vector<int32_t> labels;  // None if every token is trained.
  ChatCounts chat;
};

struct RowCounts {
  int64_t too_long = 0;
  int64_t without_target = 0;
  int64_t truncated = 0;
  int64_t targets = 0;
  ChatCounts chat;
};

}  // namespace zrun
