#include "data/chat/chat_model.h"

#include <fmt/ranges.h>

#include "data/tokenizer/tokenizer_folder.h"

namespace zrun {

ChatModel ChatModel::read(const Path& model_folder) {
  return {TokenizerTemplates::read(model_folder), stop_token_ids({model_folder})};
}

std::string ChatModel::describe() const { return fmt::format("{} {}", templates.describe(), stop_ids); }

}  // namespace zrun
