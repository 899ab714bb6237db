#include "runtime/session/inputs/saved_templates.h"

#include <set>

#include "data/chat/templates.h"
#include "data/tokenizer/tokenizer_folder.h"

namespace zrun {
namespace {

using NamedTemplates = std::map<std::string, std::string>;

NamedTemplates templates_in(const Path& folder) {
  NamedTemplates sources;
  for (const auto& [name, text] : read_named_templates(folder)) sources[name] = text.source;
  return sources;
}

// A saved model has no subfolders, so several templates go into tokenizer_config.json. A chat_template.jinja
// beside that list would hide all of it.
void write_templates(const NamedTemplates& templates, const Path& folder, SmallFiles& files) {
  Json config = TokenizerFolder{folder, &files}.object(tokenizer_config_name);
  if (templates.size() == 1 && templates.contains("default")) {
    files[std::string(chat_template_name)] = templates.at("default");
    // Older versions of transformers read only this key.
    if (!config.contains("chat_template") || config["chat_template"] == templates.at("default")) return;
    config["chat_template"] = templates.at("default");
  } else {
    files.erase(std::string(chat_template_name));
    config["chat_template"] = Json::array();
    for (const auto& [name, source] : templates) {
      config["chat_template"].push_back({{"name", name}, {"template", source}});
    }
  }
  files[std::string(tokenizer_config_name)] =
      config.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

// Whoever prompts the model does not know the run's chat_template_kwargs, so they become the defaults.
std::string with_default_variables(const std::string& source, const OrderedJson& variables) {
  const auto is_in_names = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
  std::string defaults;
  for (const auto& [name, value] : variables.items()) {
    if (name.empty() || std::isdigit(static_cast<unsigned char>(name[0])) != 0 ||
        !std::ranges::all_of(name, is_in_names) || source.find(name) == std::string::npos) {
      continue;
    }
    defaults += fmt::format("{{% if {0} is not defined %}}{{% set {0} = {1} %}}{{% endif %}}\n", name,
                            value.is_null() ? "none" : value.dump());
  }
  return defaults + source;
}

// The default is the top-level template or else the tokenizer's, if a dataset uses that, or else the first.
NamedTemplates templates_of_chats(const std::vector<std::optional<TemplateText>>& chats,
                                  const std::optional<TemplateText>& top_level, const Path& folder) {
  NamedTemplates templates;
  for (const std::optional<TemplateText>& chat : chats) {
    if (!chat) {
      if (templates.empty()) templates = templates_in(folder);
    } else if (top_level && top_level->source == chat->source) {
      templates["default"] = top_level->source;
    }
  }
  std::set<std::string> saved;
  if (templates.contains("default") && !templates.contains("tool_use")) saved.insert(templates["default"]);
  int others = 0;
  for (const std::optional<TemplateText>& chat : chats) {
    if (!chat || !saved.insert(chat->source).second) continue;
    templates[templates.contains("default") ? fmt::format("trained_{}", ++others) : "default"] = chat->source;
  }
  return templates;
}

}  // namespace

void keep_chat_templates(const Path& folder, SmallFiles& files) {
  if (!local_files().exists(folder / named_templates_folder_name) &&
      !local_files().exists(folder / processor_template_name)) {
    return;
  }
  if (const NamedTemplates templates = templates_in(folder); !templates.empty()) {
    write_templates(templates, folder, files);
  }
}

void save_chat_templates(const Config& config, const Path& model_folder, SmallFiles& files,
                         const Notify& notify) {
  const auto chosen = [&](const std::optional<TemplateText>& text) {
    return text && !text->name.empty() ? choose_template(text, TokenizerTemplates::read(model_folder)) : text;
  };
  std::vector<std::optional<TemplateText>> chats;  // Absent for the tokenizer's template.
  std::set<std::string> used;
  for (const DatasetSource& source : config.data.datasets) {
    if (source.type != RowType::chat) continue;
    used.insert(chats.emplace_back(chosen(source.chat.own_template)).value_or(TemplateText{}).source);
  }
  const std::optional<TemplateText> configured = config.data.chat_template.text();
  const std::optional<TemplateText> top_level = chosen(configured);
  if (chats.empty() && (configured || !config.data.default_system_message.empty()))
    chats.push_back(top_level);
  NamedTemplates templates = templates_of_chats(chats, top_level, model_folder);
  NamedTemplates of_adapter;
  if (config.adapter.enabled && config.adapter.model_dir)
    of_adapter = templates_in(*config.adapter.model_dir);
  if (templates.empty() && !of_adapter.empty()) return write_templates(of_adapter, model_folder, files);
  if (templates.empty()) return keep_chat_templates(model_folder, files);
  if (used.size() > 1 && templates.contains("trained_1")) {
    notify(
        note("the datasets use several chat templates; the top-level one, or else the tokenizer's or the "
             "first, is saved as the default, and the others as 'trained_1' and so on"));
  }
  const OrderedJson variables = parse_ordered_json(config.data.chat_template_kwargs, "chat_template_kwargs");
  for (auto& entry : templates) {
    entry.second = with_default_system_message(with_default_variables(entry.second, variables),
                                               config.data.default_system_message);
  }
  if (of_adapter.contains("default") && templates.contains("default") &&
      of_adapter["default"] != templates["default"]) {
    notify(
        note("the adapter in lora_model_dir has another chat template than this run; to keep it, name its "
             "chat_template.jinja in chat_template_jinja"));
  }
  write_templates(templates, model_folder, files);
}

}  // namespace zrun
