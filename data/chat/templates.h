#pragma once

#include "core/json.h"
#include "data/chat/options.h"

namespace zrun {

constexpr std::string_view chat_template_name = "chat_template.jinja";
constexpr int64_t max_template_file_bytes = 1 * mebi;

// "chatml" or "llama3".
TemplateText built_in_template(std::string_view name);

// All chat templates of a folder's tokenizer, by name. Among them may be "default" and "tool_use".
std::map<std::string, TemplateText> read_named_templates(const Path& model_folder);

// What a model folder's tokenizer brings to a chat.
struct TokenizerTemplates {
  static TokenizerTemplates read(const Path& model_folder);
  std::string describe() const;  // All of it.

  std::optional<TemplateText> plain;
  std::optional<TemplateText> for_tools;
  std::map<std::string, std::string> special_tokens;  // By the names that templates know, such as bos_token.
};

}  // namespace zrun
