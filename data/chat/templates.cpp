#include "data/chat/templates.h"

#include <fmt/ranges.h>

#include "core/text_file.h"
#include "data/tokenizer/tokenizer_config.h"

namespace zrun {
namespace {

std::map<std::string, TemplateText> read_template_files(const Path& model_folder) {
  std::map<std::string, TemplateText> found;
  const auto read = [&](const std::string& name, const Path& path) {
    found[name] = {read_text_file(path, max_template_file_bytes), path.string()};
  };
  if (local_files().exists(model_folder / chat_template_name)) {
    read("default", model_folder / chat_template_name);
  }
  const Path others = model_folder / named_templates_folder_name;
  if (!local_files().exists(others)) return found;
  for (const Path name : local_files().list(others)) {
    if (name.extension() == ".jinja" && !name.string().starts_with('.')) read(name.stem(), others / name);
  }
  return found;
}

std::string source_of(const std::optional<TemplateText>& text) { return text ? text->source : ""; }

}  // namespace

std::map<std::string, TemplateText> read_template_key(const TokenizerFolder& folder, std::string_view name) {
  const Json file = folder.object(name);
  const JsonFields config(file, folder.origin(name));
  const std::string origin = config.origin() + ": chat_template";
  const Json& value = config.optional("chat_template");
  std::map<std::string, TemplateText> found;
  if (value.is_string()) {
    found["default"] = {value, origin};
  } else if (value.is_object()) {
    for (const auto& entry : value.items()) {
      found[entry.key()] = {JsonFields(value, origin).text(entry.key()), origin};
    }
  } else if (!value.is_null()) {
    for (const Json& entry : config.array("chat_template")) {
      const JsonFields named(entry, origin);
      found[named.text("name")] = {named.text("template"), origin};
    }
  }
  return found;
}

// As in transformers, template files hide all templates of tokenizer_config.json. Where it would be left
// without a default, the other places still give one.
std::map<std::string, TemplateText> read_named_templates(const Path& model_folder) {
  std::map<std::string, TemplateText> found = read_template_files(model_folder);
  for (const std::string_view name : {tokenizer_config_name, processor_template_name}) {
    if (!found.contains("default")) found.merge(read_template_key({model_folder}, name));
  }
  return found;
}

TokenizerTemplates TokenizerTemplates::read(const Path& model_folder) {
  TokenizerTemplates found;
  for (const auto& [name, text] : read_named_templates(model_folder)) {
    if (name == "default") found.plain = text;
    if (name == "tool_use") found.for_tools = text;
  }
  const TokenizerFolder folder{model_folder};
  TokenizerConfig config = TokenizerConfig::read(folder, nullptr);
  if (config.may_have_default_tokens && local_files().exists(model_folder / tokenizer_json_name)) {
    const TokenizerJson tokenizer(folder);
    config = TokenizerConfig::read(folder, &tokenizer);
  }
  for (const auto& [name, token] : config.named_tokens) found.special_tokens[name] = token.content;
  return found;
}

std::string TokenizerTemplates::describe() const {
  return fmt::format("{:?} {:?} {}", source_of(plain), source_of(for_tools), special_tokens);
}

std::string ChatOptions::describe() const {
  return fmt::format("{:?} {:?} {:?} {:?} {:?} {:?} {:?} {:?} {} {} {} {} {} {} {}", source_of(own_template),
                     own_template ? own_template->name : "", default_system_message, split_thinking_key,
                     template_variables, messages_field, tools_field, training_field, message_keys, roles,
                     roles_to_train, static_cast<int>(train_on_eos),
                     static_cast<int>(train_on_eot.value_or(train_on_eos)), eot_tokens, drops_system_message);
}

ChatModel ChatModel::read(const Path& model_folder) {
  return {TokenizerTemplates::read(model_folder), stop_token_ids({model_folder})};
}

std::string ChatModel::describe() const { return fmt::format("{} {}", templates.describe(), stop_ids); }

}  // namespace zrun
