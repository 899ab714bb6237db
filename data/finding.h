#pragma once

#include <string>
#include <vector>

namespace zrun {

// Something about a row that the user must hear of, or that decides whether a run may start.
struct Finding {
  enum class Kind : uint8_t {
    // Losses. A row that has one is dropped, unless allow_dropped lists the name.
    lost_turn,    // Named by its role.
    lost_part,    // Of a trained turn: its content, reasoning or tool_calls.
    lost_media,   // A content part that is not text, named by its type.
    invalid_row,  // Its messages cannot be read, or the template refuses them. It is dropped even if allowed.
    lost_key,     // Nothing reads it, and its turn has no other text.
    lost_weight,  // A weight other than 0 and 1, named by its key.
    lost_column,  // Text that has no place in the prompt, named by its column.
    // What is only reported.
    stripped_part,   // The template renders it in the last turn alone.
    untrained_part,  // Left out of a turn that is not trained.
    ignored_key,
    ignored_tools,
    unused_column,
    other_role,
    empty_answer,
    unmarked_answer,
    // How trained turns end.
    ended_turn,
    open_turn,         // Named by the text that follows it.
    endless_turn,      // It ends in a token at which generate() would not stop, which names it.
    spelled_out_stop,  // The text has a stop token there, which names it, but the ids do not.
    cut_turn,
    // What became of the row.
    too_long,
    truncated,
    without_target,
    dropped_for_loss,
    has_flag,
  };

  Kind kind;
  std::string name = {};

  bool is_loss() const { return kind <= Kind::lost_column; }
  auto operator<=>(const Finding&) const = default;
};

constexpr std::string_view invalid_rows_name = "invalid";

using Findings = std::vector<Finding>;

}  // namespace zrun
