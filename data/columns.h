#pragma once

#include <array>
#include <string_view>

#include "core/text.h"
#include "data/source.h"

// The column names that zrun recognizes in a data file.
namespace zrun {

// The columns of a chat row, in the order in which they are tried if the config names none.
constexpr std::array<std::string_view, 3> message_columns{"messages", "conversations", "conversation"};
constexpr std::array<std::string_view, 2> tool_columns{"tools", "functions"};
constexpr std::array<std::string_view, 2> system_columns{"system", "system_prompt"};
constexpr std::string_view template_variables_column = "chat_template_kwargs";

// The keys that hold reasoning, in a chat message or an Alpaca row.
constexpr std::array<std::string_view, 4> reasoning_keys{"reasoning_content", "reasoning", "thinking",
                                                         "thought"};

// Other tools' masks in a pre-tokenized row, and misspellings of `labels`.
constexpr std::array<std::string_view, 6> foreign_mask_columns{
    "completion_mask", "assistant_masks", "loss_mask", "label", "lables", "Labels"};

enum class AlpacaColumn { instruction, input, output, system, history, reasoning, unused };
AlpacaColumn alpaca_column(std::string_view name, const PromptFormat& format);

// Whether the samples may depend on a top-level column. A reader need not decode any other, and may give
// null for it.
bool uses_column(const DatasetSource& source, std::string_view column);

}  // namespace zrun
