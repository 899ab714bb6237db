#pragma once

#include "core/file_names.h"
#include "data/chat/named_templates.h"
#include "data/tokenizer/tokenizer_folder.h"

namespace zrun {

constexpr int64_t max_template_file_bytes = 1 * mebi;

// A file's chat_template key holds one template, a list of named ones, or an object of them.
std::map<std::string, TemplateText> read_template_key(const TokenizerFolder& folder, std::string_view name);

// All chat templates of a folder's tokenizer, by name. Among them may be "default" and "tool_use".
std::map<std::string, TemplateText> read_named_templates(const Path& model_folder);

// The chat templates and special tokens of a model's tokenizer.
struct TokenizerTemplates {
  static TokenizerTemplates read(const Path& model_folder);
  std::string describe() const;  // Every member as text, for the token cache's stamp.

  std::optional<TemplateText> plain;
  std::optional<TemplateText> for_tools;
  std::map<std::string, std::string> special_tokens;  // By the names that templates know, such as bos_token.
};

// A model's chat templates and stop tokens.
struct ChatModel {
  static ChatModel read(const Path& model_folder);
  std::string describe() const;  // Every member as text, for the token cache's stamp.

  TokenizerTemplates templates;
  std::vector<int32_t> stop_ids;  // The tokens at which generate() stops.
};

}  // namespace zrun
