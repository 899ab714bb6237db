#pragma once

#include "data/chat/templates.h"

namespace zrun {

// What a model folder says about chats.
struct ChatModel {
  static ChatModel read(const Path& model_folder);
  std::string describe() const;  // All of it.

  TokenizerTemplates templates;
  std::vector<int32_t> stop_ids;  // Where generate() stops.
};

}  // namespace zrun
