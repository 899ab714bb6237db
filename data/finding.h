#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace zrun {

// A fact about a row that is reported to the user, or that decides whether the run may start.
struct Finding {
  enum class Kind : uint8_t {
    // Omissions: text of the row that would not reach the model. The row is dropped, unless allow_dropped
    // lists the finding's name.
    lost_turn,    // The name is the turn's role.
    lost_part,    // The name is "content", "reasoning" or "tool_calls", in a trained turn.
    lost_media,   // A content part that is not text. The name is its type.
    invalid_row,  // Its messages cannot be read, or the template refuses them. It is dropped even if allowed.
    lost_key,     // An unknown key in a turn that has no other text.
    lost_weight,  // A weight other than 0 or 1. The name is its key.
    lost_column,  // Text that the prompt cannot hold. The name is its column.
    // These are only reported.
    stripped_part,   // The template renders this part only in the last turn.
    untrained_part,  // Left out of a turn that is not trained.
    ignored_key,
    ignored_tools,
    unused_column,
    other_role,
    empty_answer,
    unmarked_answer,
    // How trained turns end.
    ended_turn,
    open_turn,         // No stop token ends the turn. The name is the text that follows it.
    endless_turn,      // generate() would not stop at the turn's last token, which is the name.
    spelled_out_stop,  // The turn ends in the named stop token, but that is tokenized as plain text.
    cut_turn,
    // What happened to the row.
    too_long,
    truncated,
    without_target,
    dropped_for_omission,
    has_flag,
    empty_prompt,
  };

  Kind kind;
  std::string name = {};

  bool is_omission() const { return kind <= Kind::lost_column; }
  auto operator<=>(const Finding&) const = default;
};

constexpr std::string_view invalid_rows_name = "invalid";

using Findings = std::vector<Finding>;

}  // namespace zrun
