#include "runtime/session/inputs/tokenizer_companions.h"

#include "data/chat/templates.h"
#include "data/tokenizer/tokenizer.h"
#include "runtime/session/inputs/saved_templates.h"
#include "runtime/session/inputs/saved_token_ids.h"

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

}  // namespace zrun
