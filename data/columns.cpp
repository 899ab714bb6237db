#include "data/columns.h"

#include "core/text.h"

namespace zrun {

AlpacaColumn alpaca_column(std::string_view name, const PromptFormat& format) {
  if (const std::optional<PromptColumns>& own = format.columns) {
    if (name.empty()) return AlpacaColumn::unused;
    if (name == own->instruction) return AlpacaColumn::instruction;
    if (name == own->output) return AlpacaColumn::output;
    if (name == own->input) return AlpacaColumn::input;
    return name == own->system ? AlpacaColumn::system : AlpacaColumn::unused;
  }
  const std::string column = to_lower_ascii(trim(name));
  if (column == "instruction") return AlpacaColumn::instruction;
  if (is_among(column, {"input", "context"})) return AlpacaColumn::input;
  if (is_among(column, {"output", "response"})) return AlpacaColumn::output;
  if (is_among(column, system_columns)) return AlpacaColumn::system;
  if (column == "history") return AlpacaColumn::history;
  return is_among(column, reasoning_keys) ? AlpacaColumn::reasoning : AlpacaColumn::unused;
}

bool uses_column(const DatasetSource& source, std::string_view column) {
  const ChatOptions& chat = source.chat;
  const bool is_of_pair = column == source.prompt_field || column == source.completion_field;
  switch (source.type) {
    case RowType::prompt_completion: return is_of_pair;
    case RowType::segments: return column == "segments";
    case RowType::completion: return column == source.text_field;
    case RowType::alpaca: return alpaca_column(column, source.prompt) != AlpacaColumn::unused;
    case RowType::chat:
      return (chat.messages_field.empty() ? is_among(column, message_columns) || is_of_pair
                                          : column == chat.messages_field) ||
             (chat.tools_field.empty() ? is_among(column, tool_columns) : column == chat.tools_field) ||
             is_among(column, system_columns) || column == template_variables_column;
    case RowType::tokenized: break;
  }
  return is_among(column, {"input_ids", "labels", "attention_mask", "position_ids"}) ||
         is_among(column, foreign_mask_columns);
}

}  // namespace zrun
