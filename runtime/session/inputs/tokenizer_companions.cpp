#include "runtime/session/inputs/tokenizer_companions.h"

#include <algorithm>
#include <set>
#include "data/chat/templates.h"
#include "data/tokenizer/tokenizer.h"
#include "data/tokenizer/tokenizer_definition.h"
#include "data/tokenizer/tokenizer_folder.h"

namespace zrun {
namespace {

int32_t require_token(TokenizerDefinition& tokenizer, const std::string& token) {
  const std::optional<int32_t> id = tokenizer.json.find_token(token);
  if (!id) {
    throw InputError(
        "eot_tokens has {}, which is not a token of the model; check its spelling, or add it with 'tokens'",
        in_quotes(token));
  }
  return *id;
}

void save_tokenizer(SmallFiles saved, SmallFiles& files) {
  for (auto& [name, text] : saved) {
    if (name != special_tokens_map_name || files.contains(name)) files[name] = std::move(text);
  }
}

// Programs that read vocab.json or SentencePiece's tokenizer.model take the other tokens from this file.
void save_added_tokens_file(TokenizerJson& tokenizer, SmallFiles& files) {
  if (!files.contains(std::string(added_tokens_name)) && !files.contains("tokenizer.model")) return;
  Json ids = Json::object();
  for (const auto& [id, token] : tokenizer.added_tokens()) {
    if (id >= tokenizer.vocabulary_size()) ids[token.content] = id;
  }
  files[std::string(added_tokens_name)] = ids.dump(2) + "\n";
}

// Changes nothing else, because pre-tokenized rows have the ids of the class that the files name.
void save_named_token(const std::string& key, const std::string& token, const Path& folder,
                      SmallFiles& files) {
  for (const std::string_view name : {tokenizer_config_name, special_tokens_map_name}) {
    if (name == special_tokens_map_name && !files.contains(std::string(name))) continue;
    Json fields = TokenizerFolder{folder, &files}.object(name);
    if (fields[key] == token) continue;
    fields[key] = token;
    files[std::string(name)] = fields.dump(2) + "\n";
  }
}

// Such an adapter was trained on the ids of tokenizer.json, but was saved under the model's own class.
bool is_of_first_release(const Path& adapter) {
  return TokenizerFolder{adapter}.text(base_fingerprint_name).value_or("").starts_with("1 ");
}

// With a shorter limit, `truncation=True` would cut what the model was trained to read.
void allow_length(int64_t sequence_len, const Path& folder, SmallFiles& files) {
  Json fields = TokenizerFolder{folder, &files}.object(tokenizer_config_name);
  const Json limit = fields.value("model_max_length", Json());
  if (!limit.is_number() || limit.get<double>() >= static_cast<double>(sequence_len)) return;
  fields["model_max_length"] = sequence_len;
  files[std::string(tokenizer_config_name)] = fields.dump(2) + "\n";
}

void save_run_tokenizer(const Config& config, RunTokenizer& run, const Path& folder, SmallFiles& files) {
  TokenizerDefinition& tokenizer = run.definition;
  const TokenChanges& changes = config.vocabulary.changes;
  if (run.has_changed_tokens) save_added_tokens_file(tokenizer.json, files);
  // The library has no datasets, and tokenizes whenever zrun can.
  if (config.data.datasets.empty() ? Tokenizer::can_read(TokenizerFiles::of(tokenizer))
                                   : tokenizes_text(config)) {
    return save_tokenizer(tokenizer.files_to_save(), files);
  }
  if (run.has_changed_tokens || !changes.additional_special.empty()) {
    return save_tokenizer(tokenizer.files_of_own_class(), files);
  }
  for (const auto& [name, token] : tokenizer.config.named_tokens) {
    if (changes.named.contains(name)) save_named_token(name, token.content, folder, files);
  }
}

// Without a generation_config.json, transformers takes the settings from config.json.
Json generation_settings_in(const Json& config) {
  std::vector<const char*> keys{"bos_token_id", "pad_token_id", "max_length", "repetition_penalty"};
  // transformers refuses to save these settings unless they have an effect.
  if (config.value("do_sample", Json()) == true) {
    keys.insert(keys.end(), {"do_sample", "temperature", "top_k", "top_p"});
  }
  Json settings = Json::object();
  for (const char* key : keys) {
    if (!config.value(key, Json()).is_null()) settings[key] = config[key];
  }
  return settings;
}

// Writes the ids of the tokenizer's start, end and pad tokens into config.json and generation_config.json, as
// transformers' Trainer does. Generation then stops at the EOS token, at `turn_ends`, and at the model's
// earlier stop tokens.
void align_token_ids(const TokenizerDefinition& tokenizer, const std::vector<int32_t>& turn_ends,
                     const Path& folder, SmallFiles& files) {
  const TokenizerFolder texts{folder, &files};
  const Json old_config = texts.object(config_name);
  const Json old_settings = texts.object(generation_config_name);
  Json config = old_config;
  Json settings = texts.text(generation_config_name) ? old_settings : generation_settings_in(config);
  // A model cannot be loaded with a pad token for which it has no embedding.
  const auto id_of = [&](std::string_view name) -> std::optional<int32_t> {
    const TokenizerJson::Entry* entry =
        tokenizer.json.find_added(tokenizer.config.named_token(name).value_or(""));
    return entry != nullptr && entry->id < vocabulary_of(config) ? std::optional(entry->id) : std::nullopt;
  };

  std::vector<int32_t> stops = stop_token_ids(texts);
  if (const std::optional<int32_t> end = id_of("eos_token")) {
    if (std::ranges::count(stops, *end) == 0) stops.insert(stops.begin(), *end);
    const Json own = config.value("eos_token_id", Json());
    if (std::ranges::count(own, Json(*end)) == 0) config["eos_token_id"] = *end;
  } else if (const Json own = config.value("eos_token_id", Json());
             !tokenizer.config.named_token("eos_token")) {
    // Texts then end with the first EOS token of config.json.
    if (!own.empty() && own.front().is_number_unsigned() &&
        std::ranges::count(stops, own.front().get<int32_t>()) == 0) {
      stops.insert(stops.begin(), own.front().get<int32_t>());
    }
  }
  for (const int32_t id : turn_ends) {
    if (std::ranges::count(stops, id) == 0) stops.push_back(id);
  }
  if (!stops.empty() && settings["eos_token_id"] != Json(stops)) {
    settings["eos_token_id"] = stops.size() == 1 ? Json(stops.front()) : Json(stops);
  }

  for (const std::string name : {"bos_token", "pad_token"}) {
    if (const std::optional<int32_t> id = id_of(name)) config[name + "_id"] = settings[name + "_id"] = *id;
  }
  // transformers refuses to save a negative id.
  if (settings.value("pad_token_id", Json(0)) < 0) settings.erase("pad_token_id");

  if (config != old_config) files[std::string(config_name)] = config.dump(2) + "\n";
  if (settings == old_settings) return;
  settings.erase("_from_model_config");  // transformers 4 might take the ids from config.json again.
  files[std::string(generation_config_name)] = settings.dump(2) + "\n";
}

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

// Gives `files` all chat templates of the tokenizer in `folder`, also those in its subfolder.
void keep_chat_templates(const Path& folder, SmallFiles& files) {
  if (!local_files().exists(folder / named_templates_folder_name) &&
      !local_files().exists(folder / processor_template_name)) {
    return;
  }
  if (const NamedTemplates templates = templates_in(folder); !templates.empty()) {
    write_templates(templates, folder, files);
  }
}

// Gives `files` the chat templates that the run trains with, and no other that transformers might choose.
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
  if (chats.empty() && (configured || !config.data.default_system_message.empty())) {
    chats.push_back(top_level);
  }
  NamedTemplates templates = templates_of_chats(chats, top_level, model_folder);
  NamedTemplates of_adapter;
  if (config.adapter.enabled && config.adapter.model_dir) {
    of_adapter = templates_in(*config.adapter.model_dir);
  }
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

}  // namespace

void adapt_tokenizer_files(const Config& config, const Path& model_folder,
                           std::optional<RunTokenizer> tokenizer, SmallFiles& files, const Notify& notify) {
  const std::map<std::string, std::string>& named = config.vocabulary.changes.named;
  if (tokenizer) {
    // An adapter that is trained further keeps the stop tokens that it has learnt.
    std::vector<int32_t> turn_ends;
    if (config.adapter.enabled && config.adapter.model_dir) {
      turn_ends = stop_token_ids({*config.adapter.model_dir});
    }
    for (const std::string& token : config.data.eot_tokens) {
      turn_ends.push_back(require_token(tokenizer->definition, token));
    }
    align_token_ids(tokenizer->definition, turn_ends, model_folder, files);
    save_run_tokenizer(config, *tokenizer, model_folder, files);
    allow_length(config.data.sequence_len, model_folder, files);
  } else if (named.contains("pad_token") && files.contains(std::string(tokenizer_config_name))) {
    save_named_token("pad_token", named.at("pad_token"), model_folder, files);
  }
  save_chat_templates(config, model_folder, files, notify);
}

void take_adapters_tokenizer(FileSystem& disk, const Path& model_folder, const Path& adapter,
                             SmallFiles& files) {
  const auto adapter_has = [&](std::string_view name) { return disk.exists(adapter / name); };
  const bool has_own_templates = adapter_has(tokenizer_config_name) || adapter_has(chat_template_name);
  // What is left of the model's tokenizer would overrule the adapter's.
  std::erase_if(files, [&](const auto& file) {
    const std::string& name = file.first;
    if (name == chat_template_name) return has_own_templates && !adapter_has(name);
    const bool declares_tokens =
        name == special_tokens_map_name || name == added_tokens_name || name == tekken_name;
    return declares_tokens && !adapter_has(name) && adapter_has(tokenizer_config_name) &&
           adapter_has(tokenizer_json_name);
  });
  files.erase(std::string(processor_template_name));
  keep_chat_templates(has_own_templates ? adapter : model_folder, files);
  if (const std::optional<TokenizerDefinition> tokenizer = readable_tokenizer({adapter, &files})) {
    align_token_ids(*tokenizer, {}, adapter, files);
    if (is_of_first_release(adapter) && Tokenizer::can_read(TokenizerFiles::of(*tokenizer))) {
      save_tokenizer(tokenizer->files_to_save(), files);
    }
  }
}

SmallFiles prompting_files(const BaseModel& model) {
  SmallFiles files = model.companion_files;
  if (files.contains(std::string(config_name))) return files;
  // An adapter is saved without a config.json, and uses that of its base.
  Json config = read_json_object(model.folder / config_name, max_model_config_bytes);
  config["vocab_size"] = model.spec.vocabulary;
  files[std::string(config_name)] = config.dump();
  return files;
}

}  // namespace zrun
