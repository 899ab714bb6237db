#include "data/tokenizer/tokenizer_config.h"

#include <algorithm>
#include <set>

#include "core/text.h"
#include "data/tokenizer/byte_pair_encoder.h"

namespace zrun {
namespace {

constexpr size_t most_named_tokens = 1024;

TokenizerClass class_of(const Json& fields, const Json& model) {
  const Json model_type = model.value("model_type", Json());
  // For these model types, transformers ignores the class that the files name.
  if (model_type == "qwen2") return TokenizerClass::qwen2;
  if (model_type == "mistral" || model_type == "olmo2") return TokenizerClass::generic;

  Json name = fields.value("tokenizer_class", Json());
  if (!name.is_string()) name = model.value("tokenizer_class", Json());
  if (!name.is_string()) return model_type == "qwen3" ? TokenizerClass::qwen2 : TokenizerClass::generic;
  for (const auto& [start, known] : {std::pair{"LlamaTokenizer", TokenizerClass::llama},
                                     {"GPT2Tokenizer", TokenizerClass::gpt2},
                                     {"GPTNeoXTokenizer", TokenizerClass::gpt_neox},
                                     {"Qwen2Tokenizer", TokenizerClass::qwen2}}) {
    if (name.get_ref<const std::string&>().starts_with(start)) return known;
  }
  return TokenizerClass::generic;
}

std::map<std::string, std::string> default_tokens(TokenizerClass tokenizer_class) {
  const std::string end = "<|endoftext|>";
  switch (tokenizer_class) {
    case TokenizerClass::llama: return {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}};
    case TokenizerClass::gpt2: return {{"bos_token", end}, {"eos_token", end}, {"unk_token", end}};
    case TokenizerClass::gpt_neox:
      return {{"bos_token", end}, {"eos_token", end}, {"unk_token", end}, {"pad_token", "<|padding|>"}};
    case TokenizerClass::qwen2: return {{"eos_token", end}, {"unk_token", end}, {"pad_token", end}};
    case TokenizerClass::generic: break;
  }
  return {};
}

// Null unless the member is a token.
Json content_of(const Json& fields, std::string_view key) {
  const Json token = fields.value(key, Json());
  const Json content = token.is_object() ? token.value("content", Json()) : token;
  return content.is_string() ? content : Json();
}

// A class has defaults for the names that the files leave out, and tokenizer.json may name a pad token. A
// default that is no added token would become a token that the model has never seen, so it is left out.
void add_default_tokens(const TokenizerJson& tokenizer, TokenizerClass tokenizer_class, Json& declared) {
  std::map<std::string, std::string> defaults = default_tokens(tokenizer_class);
  if (const Json& padding = tokenizer.part("padding"); padding.is_object()) {
    if (const Json pad = content_of(padding, "pad_token"); pad.is_string()) {
      defaults.emplace("pad_token", pad);
    }
  }
  for (const auto& [name, token] : defaults) {
    if (tokenizer.find_added(token) != nullptr) declared.emplace(name, token);
  }
}

void read_special_tokens(const Json& declared, const std::string& origin, TokenizerConfig& config) {
  const auto name = [&](std::string_view key, const Json& fields) {
    if (content_of(fields, key).is_null()) return;
    config.name_token(key, DeclaredToken::parse(fields.at(key), true, fmt::format("{}: {}", origin, key)));
  };
  for (const std::string_view key : standard_token_names) name(key, declared);
  for (const auto& member : declared.items()) {
    if (member.key().ends_with("_token")) name(member.key(), declared);
  }
  const Json extra = declared.value("extra_special_tokens", Json());
  if (extra.is_object()) {
    for (const auto& member : extra.items()) name(member.key(), extra);
  }
}

// transformers 5 calls the list extra_special_tokens, which in transformers 4 is an object of named tokens.
Json listed_tokens(const Json& fields) {
  const Json list = fields.value("extra_special_tokens", fields.value("additional_special_tokens", Json()));
  return list.is_array() ? list : Json::array();
}

void read_decoder(const JsonFields& fields, TokenizerConfig& config) {
  if (!fields.has("added_tokens_decoder")) return;
  const JsonFields decoder = fields.object("added_tokens_decoder");
  for (const auto& [key, token] : fields.required("added_tokens_decoder").items()) {
    const std::optional<int64_t> id = parse_number<int64_t>(key);
    if (!id) throw InputError("{}: the key {} must be a token id", decoder.origin(), in_quotes(key));
    config.numbered_tokens[*id] = DeclaredToken::parse(token, false, decoder.object(key).origin());
  }
}

void read_added_tokens_file(const TokenizerFolder& folder, const Json& listed, TokenizerConfig& config) {
  std::set<Json> special;
  for (const Json& token : listed) special.insert(token.is_object() ? token.value("content", Json()) : token);
  for (const std::string_view name : standard_token_names) {
    special.emplace(config.named_token(name).value_or(""));
  }
  const Json ids = folder.object(added_tokens_name);
  const JsonFields fields(ids, folder.origin(added_tokens_name));
  for (const auto& member : ids.items()) {
    config.numbered_tokens[fields.integer(member.key(), 0, max_token_id)] =
        DeclaredToken::parse(member.key(), special.contains(member.key()), fields.origin());
  }
}

}  // namespace

TokenizerConfig TokenizerConfig::read(const TokenizerFolder& folder, const TokenizerJson* tokenizer) {
  TokenizerConfig config{.fields = folder.object(tokenizer_config_name),
                         .model = folder.object("config.json")};
  config.tokenizer_class = class_of(config.fields, config.model);
  const std::string origin = folder.origin(tokenizer_config_name);
  const Json map = folder.object(special_tokens_map_name);

  Json declared = config.fields;
  if (!config.has_decoder()) declared.update(map);
  // Fall back to special_tokens_map.json, rather than have no EOS token.
  if (content_of(declared, "eos_token").is_null() && map.contains("eos_token")) {
    declared["eos_token"] = map["eos_token"];
  }
  config.may_have_default_tokens =
      !declared.contains("pad_token") ||
      std::ranges::any_of(default_tokens(config.tokenizer_class),
                          [&](const auto& entry) { return !declared.contains(entry.first); });
  if (tokenizer != nullptr) add_default_tokens(*tokenizer, config.tokenizer_class, declared);
  read_special_tokens(declared, origin, config);

  Json listed = listed_tokens(config.fields);
  if (config.has_decoder()) {
    read_decoder({config.fields, origin}, config);
  } else {
    const bool has_own_list = config.fields.value("extra_special_tokens", Json()).is_array() ||
                              (!config.fields.contains("extra_special_tokens") &&
                               config.fields.contains("additional_special_tokens"));
    const Json more = listed_tokens(map);
    const bool extends = map.contains("extra_special_tokens");
    if (extends) listed.insert(listed.end(), more.begin(), more.end());
    read_added_tokens_file(folder, listed, config);
    if (!extends && !has_own_list) listed = more;
  }
  for (const Json& token : listed) {
    config.extra_tokens.push_back(DeclaredToken::parse(token, true, origin + ": additional_special_tokens"));
  }
  return config;
}

std::optional<std::string> TokenizerConfig::named_token(std::string_view name) const {
  const auto named = std::ranges::find(named_tokens, name, &decltype(named_tokens)::value_type::first);
  return named == named_tokens.end() ? std::nullopt : std::optional(named->second.content);
}

void TokenizerConfig::name_token(std::string_view name, const DeclaredToken& token) {
  const auto named = std::ranges::find(named_tokens, name, &decltype(named_tokens)::value_type::first);
  if (named != named_tokens.end()) {
    named->second = token;
  } else if (named_tokens.size() < most_named_tokens) {
    named_tokens.emplace_back(name, token);
  } else {
    throw InputError("{} names more than {} tokens; list them in additional_special_tokens",
                     tokenizer_config_name, most_named_tokens);
  }
}

}  // namespace zrun
