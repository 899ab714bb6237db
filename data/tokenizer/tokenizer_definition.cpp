#include "data/tokenizer/tokenizer_definition.h"

#include <algorithm>
#include <set>

#include "core/text.h"
#include "data/tokenizer/tokenizer_step.h"

namespace zrun {
namespace {

constexpr std::string_view qwen2_pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view tekken_pattern =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|)"
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|)"
    R"(\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

Json split_step(std::string_view pattern) {
  return {{"type", "Split"}, {"pattern", {{"Regex", pattern}}}, {"behavior", "Isolated"}, {"invert", false}};
}

std::vector<DeclaredToken> special_tokens_of(const TokenizerConfig& config) {
  std::vector<DeclaredToken> tokens;
  tokens.reserve(config.named_tokens.size() + config.extra_tokens.size());
  for (const auto& named : config.named_tokens) tokens.push_back(named.second);
  tokens.insert(tokens.end(), config.extra_tokens.begin(), config.extra_tokens.end());
  return tokens;
}

void add_numbered_tokens(const TokenizerConfig& config, TokenizerJson& json) {
  std::map<int64_t, std::string> own;
  for (const auto& [id, token] : json.added_tokens()) own[id] = token.content;
  std::set<std::string> named;
  for (const auto& entry : config.named_tokens) named.insert(entry.second.content);

  for (auto [id, token] : config.numbered_tokens) {
    const bool is_taken = own.contains(id);
    const TokenizerJson::Entry* known = json.find_added(token.content);
    if ((is_taken && !config.has_decoder()) || (known != nullptr && known->token == token)) continue;
    token.special |= named.contains(token.content);
    // A class that builds the tokenizer anew takes the added tokens from the decoder, so a reserved token can
    // be renamed there.
    if (is_taken && config.tokenizer_class != TokenizerClass::generic && !json.find_token(token.content) &&
        id >= json.vocabulary_size()) {
      json.replace_token(own[id], token);
    } else {
      json.add_token(token);
    }
  }
}

// An added token keeps its options, and a new one gets those of its last mention. Qwen2's class drops them
// all.
void add_special_tokens(const TokenizerConfig& config, TokenizerJson& json) {
  const bool drops_options = config.tokenizer_class == TokenizerClass::qwen2;
  std::vector<DeclaredToken> tokens = special_tokens_of(config);
  std::erase_if(tokens, [&](const DeclaredToken& token) {
    return !drops_options && json.find_added(token.content) != nullptr;
  });
  for (const DeclaredToken& token : tokens) {
    json.add_token(drops_options ? DeclaredToken{.content = token.content} : token);
  }
}

// After a Prepend normalizer, a normalized token is found only behind a space, so "Yes.</s>" would be spelled
// out. Llama's class finds it, because it puts the space there in a pre-tokenizer instead.
void repair_llama_normalizer(const TokenizerConfig& config, TokenizerJson& json) {
  if (config.tokenizer_class != TokenizerClass::llama) return;
  const Json parts = {{"normalizer", json.part("normalizer")}};
  const auto prepends = [](const JsonFields& step) { return step.text("type") == "Prepend"; };
  if (std::ranges::none_of(steps_of({parts, json.origin()}, "normalizer", "normalizers"), prepends) ||
      std::ranges::none_of(json.added_tokens(), [](const auto& entry) { return entry.token.normalized; })) {
    return;
  }
  std::string_view scheme = config.is_set("legacy") ? "always" : "first";
  if (config.fields.value("add_prefix_space", Json()) == false) scheme = "never";
  json.replace_part("normalizer", nullptr);
  json.replace_part(
      "pre_tokenizer",
      {{"type", "Metaspace"}, {"replacement", "▁"}, {"prepend_scheme", scheme}, {"split", false}});
}

// Some of Mistral's tokenizers were published with a wrong pattern. transformers replaces it on request,
// unless the model is of another family or was saved by transformers 5.
void fix_mistral_pattern(const TokenizerConfig& config, TokenizerJson& json) {
  constexpr int64_t largest_unaffected_vocabulary = 100'000;
  if (!config.is_set("fix_mistral_regex") || !json.part("pre_tokenizer").is_object()) return;
  const Json version = config.model.value("transformers_version", Json());
  if (version.is_string() && (version >= "5" || config.model.value("model_type", Json()) != "mistral")) {
    return;
  }
  int64_t size = json.vocabulary_size();
  for (const auto& entry : json.added_tokens()) size = std::max<int64_t>(size, entry.id + 1);
  if (size <= largest_unaffected_vocabulary) return;

  Json steps = json.part("pre_tokenizer");
  if (!steps["pretokenizers"].is_array()) {
    steps = {{"type", "Sequence"}, {"pretokenizers", {nullptr, json.part("pre_tokenizer")}}};
  }
  steps["pretokenizers"][0] = split_step(tekken_pattern);
  json.replace_part("pre_tokenizer", steps);
}

bool is_what_qwen2_class_builds(const TokenizerJson& json) {
  Json steps = json.part("pre_tokenizer").is_object()
                   ? json.part("pre_tokenizer").value("pretokenizers", Json())
                   : Json();
  if (!steps.is_array() || steps.size() != 2 || !steps[1].is_object()) return false;
  steps[1].erase("trim_offsets");
  const Json bytes = {{"type", "ByteLevel"}, {"add_prefix_space", false}, {"use_regex", false}};
  return json.part("normalizer") == Json{{"type", "NFC"}} && steps[0] == split_step(qwen2_pattern) &&
         steps[1] == bytes && json.model_option("ignore_merges") != true;
}

// The generic class takes tokenizer.json as it is. These keys would make some version of transformers do
// otherwise, or say the opposite of that file.
Json generic_class_fields(const TokenizerConfig& config, const TokenizerJson& json) {
  Json fields = config.fields;
  for (const char* key :
       {"add_bos_token", "add_eos_token", "add_prefix_space", "auto_map", "fast_tokenizer_files", "from_slow",
        "legacy", "tokenizer_file", "trust_remote_code"}) {
    fields.erase(key);
  }
  if (fields.contains("fix_mistral_regex")) fields["fix_mistral_regex"] = false;
  fields["tokenizer_class"] = "PreTrainedTokenizerFast";
  // transformers 4 would also return token_type_ids, which generate() refuses.
  fields.emplace("model_input_names", Json::array({"input_ids", "attention_mask"}));
  // It would also overwrite this option.
  if (const Json& step = json.part("pre_tokenizer"); step.contains("add_prefix_space")) {
    fields["add_prefix_space"] = step["add_prefix_space"];
  }
  for (const std::string part : {"padding", "truncation"}) {
    if (!json.part(part).contains("direction")) continue;
    fields.emplace(part + "_side", json.part(part)["direction"] == "Left" ? "left" : "right");
  }
  if (config.tokenizer_class == TokenizerClass::llama) fields.emplace("padding_side", "left");
  // transformers 5 loads a qwen2 model with Qwen2's class, whichever is named. Only this key makes that class
  // take tokenizer.json as it is. It permits no code: that is an argument of from_pretrained.
  if (config.model.value("model_type", Json()) == "qwen2" && !is_what_qwen2_class_builds(json)) {
    fields["trust_remote_code"] = true;
  }
  return fields;
}

// In the spellings that both versions of transformers read.
Json special_token_fields(const TokenizerConfig& config) {
  Json fields = Json::object();
  for (const auto& [name, token] : config.named_tokens) {
    if (name.ends_with("_token")) fields[name] = token.content;
    if (std::ranges::count(standard_token_names, name) == 0) {
      fields["extra_special_tokens"][name] = token.content;
    }
  }
  for (const DeclaredToken& token : config.extra_tokens) {
    fields["additional_special_tokens"].push_back(token.content);
  }
  return fields;
}

// `fields` are those of tokenizer_config.json, apart from the tokens.
std::map<std::string, std::string> files_with_tokens(Json fields, const TokenizerConfig& config,
                                                     const TokenizerJson& json) {
  fields.erase("additional_special_tokens");
  fields.erase("extra_special_tokens");
  Json special = special_token_fields(config);
  fields.update(special);
  Json& decoder = fields["added_tokens_decoder"] = Json::object();
  for (const auto& [id, token] : json.added_tokens()) decoder[std::to_string(id)] = token.json();
  special.erase("extra_special_tokens");
  return {{std::string(tokenizer_json_name), json.text()},
          {std::string(tokenizer_config_name), fields.dump(2) + "\n"},
          {std::string(special_tokens_map_name), special.dump(2) + "\n"}};
}

// A special token keeps its role under its new text. Otherwise transformers would add the old text again.
void override_tokens(const std::map<int32_t, std::string>& overrides, TokenizerConfig& config,
                     TokenizerJson& json) {
  std::map<int32_t, std::string> old_texts;
  for (const auto& [id, token] : json.added_tokens()) old_texts[id] = token.content;
  const Json unknown_token = json.model_option("unk_token");
  std::map<std::string, std::string> renamed;
  std::map<std::string, int32_t> new_ids;
  for (const auto& [id, text] : overrides) {
    if (!old_texts.contains(id)) {
      throw InputError(
          "added_tokens_overrides has the id {}, which is not among the added_tokens of {}; choose one of "
          "those, "
          "or list {} in tokens",
          id, json.origin(), in_quotes(text));
    }
    if (text != old_texts[id] && unknown_token == old_texts[id]) {
      throw InputError("added_tokens_overrides has the id {}, which stands for unknown text; choose another",
                       id);
    }
    const int32_t owner = json.find_token(text).value_or(id);
    const int32_t first = new_ids.emplace(text, id).first->second;
    if (first != id || !overrides.contains(owner)) {
      throw InputError("added_tokens_overrides would give {} two ids, {} and {}; choose another text for one",
                       in_quotes(text), first != id ? first : owner, id);
    }
    renamed[old_texts[id]] = text;
  }
  json.rename_tokens(renamed);
  const auto follow = [&](DeclaredToken& token) {
    if (renamed.contains(token.content)) token.content = renamed[token.content];
  };
  for (auto& named : config.named_tokens) follow(named.second);
  for (DeclaredToken& token : config.extra_tokens) follow(token);
}

// Whether `token` can become a named token without a change in the ids of any text.
bool can_name(const std::string& token, const TokenizerConfig& config, const TokenizerJson& json) {
  const TokenizerJson::Entry* entry = json.find_added(token);
  if (entry == nullptr) return false;
  if (config.model.value("model_type", Json()) != "qwen2") return true;
  const DeclaredToken& own = entry->token;
  return !own.single_word && !own.lstrip && !own.rstrip &&
         (own.special || !config.is_set("split_special_tokens"));
}

}  // namespace

TokenizerDefinition::TokenizerDefinition(const TokenizerFolder& folder)
    : json(folder), config(TokenizerConfig::read(folder, &json)) {
  add_numbered_tokens(config, json);
  add_special_tokens(config, json);
  repair_llama_normalizer(config, json);
  fix_mistral_pattern(config, json);
}

void TokenizerDefinition::apply(const TokenChanges& changes) {
  if (!changes.overrides.empty()) override_tokens(changes.overrides, config, json);
  // This is the order of axolotl's schema, whatever the order in the config.
  for (const std::string name : {"bos_token", "eos_token", "pad_token", "unk_token"}) {
    if (!changes.named.contains(name)) continue;
    const DeclaredToken token{.content = changes.named.at(name)};
    if (!can_name(token.content, config, json)) json.add_token(token);
    config.name_token(name, token);
  }
  for (const std::string& text : changes.tokens) {
    const TokenizerJson::Entry* known = json.find_added(text);
    json.add_token({.content = text, .special = known != nullptr && known->token.special});
  }
  if (!changes.additional_special.empty()) config.extra_tokens.clear();
  for (const std::string& text : changes.additional_special) {
    json.add_token(config.extra_tokens.emplace_back(DeclaredToken{.content = text}));
  }
}

std::map<std::string, std::string> TokenizerDefinition::files_to_save() const {
  Json fields = generic_class_fields(config, json);
  // A name that is left out would get the default of a class.
  for (const char* name : {"bos_token", "eos_token", "unk_token", "pad_token"}) fields[name] = nullptr;
  // transformers applies these only on request, but the tokenizers library to every text.
  TokenizerJson plain = json;
  plain.replace_part("truncation", nullptr);
  plain.replace_part("padding", nullptr);
  return files_with_tokens(std::move(fields), config, plain);
}

std::map<std::string, std::string> TokenizerDefinition::files_of_own_class() const {
  return files_with_tokens(config.fields, config, json);
}

}  // namespace zrun
