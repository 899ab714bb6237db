#include "runtime/session/inputs/saved_token_ids.h"

#include <algorithm>

namespace zrun {
namespace {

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

}  // namespace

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

}  // namespace zrun
