#include "runtime/inputs/tokenizer_companions.h"

#include "data/chat/templates.h"
#include "data/tokenizer/tokenizer.h"

namespace zrun {
namespace {

// Nothing if the model has no template, or keeps the tokenizer's several.
std::optional<TemplateText> template_to_save(const Config& config, const Path& folder, const Notify& notify) {
  std::map<std::string, std::optional<TemplateText>> used;
  for (const DatasetSource& source : config.datasets) {
    const std::optional<TemplateText>& own = source.chat.own_template;
    if (source.type == RowType::chat) used[own ? own->source : ""] = own;
  }
  if (used.size() > 1) {
    notify(
        "note: the datasets use several chat templates; the top-level one, or else the tokenizer's, is "
        "saved");
  }
  std::optional<TemplateText> chosen = used.size() == 1 ? used.begin()->second : config.chat_template.text();
  if (chosen || used.empty()) return chosen;
  const TokenizerTemplates own = TokenizerTemplates::read(folder);
  return own.for_tools ? std::nullopt : own.plain;
}

// A file that lacks the key, or has that value, stays as it is.
void replace_member(SmallFiles& files, const std::string& name, const char* key, const std::string& value) {
  const auto text = files.find(name);
  if (text == files.end()) return;
  OrderedJson fields = parse_ordered_json(text->second, name);
  if (!fields.contains(key) || fields[key] == value) return;
  fields[key] = value;
  text->second = fields.dump(2, ' ', false, OrderedJson::error_handler_t::replace) + "\n";
}

void add_stop_tokens(const std::vector<std::string>& tokens, const Path& folder, SmallFiles& files) {
  TokenizerFiles tokenizer_files = TokenizerFiles::read(folder);
  if (tokenizer_files.end_token.is_null()) tokenizer_files.end_token = tokens.back();
  const Tokenizer tokenizer(tokenizer_files);
  const Path own = folder / generation_config_name;
  Json settings = local_files().exists(own) ? read_json_object(own, mebi) : Json::object();
  Json ids = settings.value("eos_token_id", Json());
  if (!ids.is_array()) ids = Json::array({ids.is_number() ? ids : Json(tokenizer.end_token())});
  for (const std::string& token : tokens) {
    const std::optional<int32_t> id = tokenizer.find_token(token);
    if (!id) {
      throw InputError(
          "{} is not a token of the model, and zrun adds none; check eot_tokens and special_tokens",
          in_quotes(token));
    }
    if (std::ranges::count(ids, Json(*id)) == 0) ids.push_back(*id);
  }
  settings["eos_token_id"] = ids;
  files[std::string(generation_config_name)] = settings.dump(2) + "\n";
}

}  // namespace

// They would need a new embedding, or a tokenizer that starts its texts with another token.
void refuse_other_special_tokens(const Config& config, const Path& model_folder) {
  std::map<std::string, std::string> others = config.special_tokens;
  if (others.erase("eos_token"); others.empty()) return;
  std::map<std::string, std::string> own = TokenizerTemplates::read(model_folder).special_tokens;
  for (const auto& [name, token] : others) {
    if (own[name] == token) continue;
    throw InputError("special_tokens.{} {} is not supported, because the tokenizer has {}; remove it", name,
                     in_quotes(token), in_quotes(own[name]));
  }
}

void adapt_tokenizer_files(const Config& config, const Path& model_folder, SmallFiles& files,
                           const Notify& notify) {
  if (const std::optional<TemplateText> text = template_to_save(config, model_folder, notify)) {
    files[std::string(chat_template_name)] = text->source;
    // Older versions of transformers read only this.
    replace_member(files, "tokenizer_config.json", "chat_template", text->source);
  }
  refuse_other_special_tokens(config, model_folder);
  std::vector<std::string> stops = config.eot_tokens;
  if (!config.end_token().empty()) {
    stops.push_back(config.end_token());
    for (const char* name : {"tokenizer_config.json", "special_tokens_map.json"}) {
      replace_member(files, name, "eos_token", stops.back());
    }
  }
  if (!stops.empty()) add_stop_tokens(stops, model_folder, files);
}

}  // namespace zrun
