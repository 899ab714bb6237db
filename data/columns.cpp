#include "data/columns.h"

#include "core/text.h"

namespace zrun {

bool uses_column(const DatasetSource& source, std::string_view column) {
  const auto is_among = [](std::string_view name, std::initializer_list<std::string_view> names) {
    return std::ranges::find(names, name) != names.end();
  };
  switch (source.type) {
    case RowType::completion: return column == source.text_field;
    case RowType::alpaca:
      return is_among(to_lower_ascii(column), {"instruction", "input", "context", "output", "system", "history"});
    case RowType::chat:
      return is_among(column, {source.chat.messages_field, source.chat.tools_field, "conversations", "system"});
    case RowType::tokenized: break;
  }
  return is_among(column, {"input_ids", "labels", "attention_mask", "position_ids", "completion_mask",
                           "assistant_masks", "loss_mask", "label", "lables", "Labels"});
}

}  // namespace zrun
