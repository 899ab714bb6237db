#include "runtime/session/inputs/tokenizer_companions.h"

#include "data/chat/templates.h"
#include "data/tokenizer/tokenizer.h"
#include "runtime/session/inputs/saved_templates.h"
#include "runtime/session/inputs/saved_token_ids.h"

namespace zrun {
namespace {

bool has_dataset(const Config& config, const std::function<bool(RowType)>& is_wanted) {
  return std::ranges::any_of(config.data.datasets, is_wanted, &DatasetSource::type);
}

// Pre-tokenized data needs no tokenizer. Other data reports the error when it is read.
std::optional<TokenizerDefinition> readable_tokenizer(const Path& folder, const SmallFiles& files) {
  try {
    return TokenizerDefinition({folder, &files});
  } catch (const InputError&) {
    return std::nullopt;
  }
}

int32_t require_token(TokenizerDefinition& tokenizer, const std::string& token) {
  const std::optional<int32_t> id = tokenizer.json.find_token(token);
  if (!id) {
    throw InputError(
        "{} is not a token of the model, and zrun adds none; check eot_tokens and special_tokens",
        in_quotes(token));
  }
  return *id;
}

void name_end_token(TokenizerDefinition& tokenizer, const std::string& token) {
  require_token(tokenizer, token);
  if (tokenizer.json.find_added(token) == nullptr) tokenizer.json.add_token({.content = token});
  if (!tokenizer.can_name(token)) {
    throw InputError(
        "transformers would drop the options of {} once it is a qwen2 model's eos_token; list it in "
        "eot_tokens "
        "instead",
        in_quotes(token));
  }
  tokenizer.config.name_token("eos_token", {.content = token});
}

// Nothing is padded in training, so a pad token that the model lacks need not stop a run.
void name_pad_token(TokenizerDefinition& tokenizer, const std::string& token, const Notify& notify) {
  TokenizerConfig& config = tokenizer.config;
  if (tokenizer.can_name(token)) return config.name_token("pad_token", {.content = token});
  const std::optional<std::string> other =
      config.named_token("pad_token") ? config.named_token("pad_token") : config.named_token("eos_token");
  if (other) config.name_token("pad_token", {.content = *other});
  notify(
      note("pad_token {} is not a special token of the model, and zrun adds no tokens, so the saved pad "
           "token is {}",
           in_quotes(token), other ? in_quotes(*other) : "none"));
}

void save_tokenizer(const TokenizerDefinition& tokenizer, SmallFiles& files) {
  for (auto& [name, text] : tokenizer.files_to_save()) {
    if (name != special_tokens_map_name || files.contains(name)) files[name] = std::move(text);
  }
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

}  // namespace

void refuse_other_special_tokens(const Config& config, const Path& model_folder) {
  if (has_dataset(config, [](RowType type) { return type == RowType::chat; }) &&
      TokenizerConfig::read({model_folder}, nullptr).is_set("split_special_tokens")) {
    throw InputError(
        "{} sets split_special_tokens, so a chat's special tokens would be spelled out and no turn would "
        "end; "
        "set it to false",
        (model_folder / tokenizer_config_name).string());
  }
  // They would need a new embedding, or a tokenizer that starts its texts with another token.
  std::map<std::string, std::string> others = config.data.special_tokens;
  others.erase("eos_token");
  others.erase("pad_token");
  if (others.empty()) return;
  std::map<std::string, std::string> own = TokenizerTemplates::read(model_folder).special_tokens;
  for (const auto& [name, token] : others) {
    if (own[name] == token) continue;
    throw InputError(
        "special_tokens.{} {} is not supported, because the tokenizer has {}; use that token, or change it "
        "in the model's tokenizer",
        name, in_quotes(token), in_quotes(own[name]));
  }
}

void adapt_tokenizer_files(const Config& config, const Path& model_folder, SmallFiles& files,
                           const Notify& notify) {
  refuse_other_special_tokens(config, model_folder);
  const auto pad = config.data.special_tokens.find("pad_token");
  const bool names_pad = pad != config.data.special_tokens.end();
  const bool needs_ids = !config.data.eot_tokens.empty() || !config.data.end_token().empty();
  std::optional<TokenizerDefinition> tokenizer =
      needs_ids ? TokenizerDefinition({model_folder, &files}) : readable_tokenizer(model_folder, files);
  if (tokenizer) {
    if (!config.data.end_token().empty()) name_end_token(*tokenizer, config.data.end_token());
    if (names_pad) name_pad_token(*tokenizer, pad->second, notify);
    // An adapter that is trained further keeps the stop tokens that it has learnt.
    std::vector<int32_t> turn_ends;
    if (config.adapter.enabled && config.adapter.model_dir)
      turn_ends = stop_token_ids({*config.adapter.model_dir});
    for (const std::string& token : config.data.eot_tokens)
      turn_ends.push_back(require_token(*tokenizer, token));
    align_token_ids(*tokenizer, turn_ends, model_folder, files);

    // The library has no datasets, and tokenizes whenever zrun can.
    if (config.data.datasets.empty()
            ? Tokenizer::can_read(TokenizerFiles::of(*tokenizer))
            : has_dataset(config, [](RowType type) { return type != RowType::tokenized; })) {
      save_tokenizer(*tokenizer, files);
    } else {
      for (const std::string name : {"eos_token", "pad_token"}) {
        const std::optional<std::string> token = tokenizer->config.named_token(name);
        if (token && config.data.special_tokens.contains(name)) {
          save_named_token(name, *token, model_folder, files);
        }
      }
    }
  } else if (names_pad && files.contains(std::string(tokenizer_config_name))) {
    save_named_token(pad->first, pad->second, model_folder, files);
  }
  if (tokenizer) allow_length(config.data.sequence_len, model_folder, files);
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
  if (const std::optional<TokenizerDefinition> tokenizer = readable_tokenizer(adapter, files)) {
    align_token_ids(*tokenizer, {}, adapter, files);
    if (is_of_first_release(adapter) && Tokenizer::can_read(TokenizerFiles::of(*tokenizer))) {
      save_tokenizer(*tokenizer, files);
    }
  }
}

}  // namespace zrun
