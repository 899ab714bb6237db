#include "data/chat/templates.h"

#include <fmt/ranges.h>

#include "core/text_file.h"

namespace zrun {
namespace {

constexpr std::string_view chatml_source =
    R"({% for turn in messages %}{{ '<|im_start|>' + turn.role + '\n' + turn.content + '<|im_end|>\n' }}{% endfor %})"
    R"({% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %})";

constexpr std::string_view llama3_source =
    R"({{ bos_token }}{% for turn in messages %}{{ '<|start_header_id|>' + turn.role + '<|end_header_id|>\n\n' }})"
    R"({{ turn.content | trim + '<|eot_id|>' }}{% endfor %})"
    R"({% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %})";

void read_template_key(const JsonFields& config, TokenizerTemplates& found) {
  const std::string origin = config.origin() + ": chat_template";
  if (config.optional("chat_template").is_string()) {
    found.plain = {config.text("chat_template"), origin};
  } else if (config.has("chat_template")) {
    for (const Json& entry : config.array("chat_template")) {
      const JsonFields named(entry, origin);
      if (named.text("name") == "default") found.plain = {named.text("template"), origin};
      if (named.text("name") == "tool_use") found.for_tools = {named.text("template"), origin};
    }
  }
}

std::string source_of(const std::optional<TemplateText>& text) { return text ? text->source : ""; }

}  // namespace

TemplateText built_in_template(std::string_view name) {
  return {std::string(name == "chatml" ? chatml_source : llama3_source),
          fmt::format("the template {}", name)};
}

TokenizerTemplates TokenizerTemplates::read(const Path& model_folder) {
  TokenizerTemplates found;
  for (const char* name : {"special_tokens_map.json", "tokenizer_config.json"}) {
    const Path path = model_folder / name;
    if (!local_files().exists(path)) continue;
    const Json config = read_json_object(path, 256 * mebi);
    for (const auto& [key, value] : config.items()) {
      const Json token = value.is_object() ? value.value("content", Json()) : value;
      if (key.ends_with("_token") && token.is_string()) found.special_tokens[key] = token;
    }
    read_template_key({config, path.string()}, found);
  }
  const auto read_file_into = [](std::optional<TemplateText>& text, const Path& path) {
    if (local_files().exists(path)) text = {read_text_file(path, max_template_file_bytes), path.string()};
  };
  read_file_into(found.plain, model_folder / chat_template_name);
  read_file_into(found.for_tools, model_folder / "additional_chat_templates/tool_use.jinja");
  return found;
}

std::string TokenizerTemplates::describe() const {
  return fmt::format("{:?} {:?} {}", source_of(plain), source_of(for_tools), special_tokens);
}

std::string ChatOptions::describe() const {
  return fmt::format("{:?} {:?} {:?} {:?} {:?} {} {} {} {} {} {} {}", source_of(own_template),
                     template_variables, messages_field, tools_field, training_field, message_keys, roles,
                     roles_to_train, static_cast<int>(train_on_eos),
                     static_cast<int>(train_on_eot.value_or(train_on_eos)), eot_tokens, drops_system_message);
}

}  // namespace zrun
