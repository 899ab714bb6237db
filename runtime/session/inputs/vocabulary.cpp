#include "runtime/session/inputs/vocabulary.h"

#include <fmt/ranges.h>

#include <set>

namespace zrun {
namespace {

constexpr const char* resized_setting = "the resized vocab_size";

bool resumes_stored_size(const Config& config, const BaseModel& model) {
  return config.vocabulary.resumed_rows == 0 || config.vocabulary.resumed_rows == model.stored_vocabulary;
}

void refuse_split_chats(const Config& config, const Path& folder) {
  if (std::ranges::count(config.data.datasets, RowType::chat, &DatasetSource::type) > 0 &&
      TokenizerConfig::read({folder}, nullptr).is_set("split_special_tokens")) {
    throw InputError(
        "{} sets split_special_tokens, so a chat's special tokens would be spelled out and no turn would "
        "end; set it to false",
        (folder / tokenizer_config_name).string());
  }
}

// The texts of all tokens that the changes mention, apart from the pad token.
std::vector<std::string> tokens_in_use(const TokenChanges& changes) {
  std::vector<std::string> texts = changes.tokens;
  texts.insert(texts.end(), changes.additional_special.begin(), changes.additional_special.end());
  for (const auto& entry : changes.overrides) texts.push_back(entry.second);
  for (const auto& [name, text] : changes.named) {
    if (name != "pad_token") texts.push_back(text);
  }
  return texts;
}

// A pad token, and a bos_token or unk_token that the model already has, can be saved without any ids.
bool needs_token_ids(const Config& config, const TokenizerFolder& folder) {
  const VocabularySection& keys = config.vocabulary;
  TokenChanges rest = keys.changes;
  std::erase_if(rest.named, [&](const auto& entry) {
    return entry.first == "pad_token" ||
           (entry.first != "eos_token" &&
            TokenizerConfig::read(folder, nullptr).named_token(entry.first) == entry.second);
  });
  return rest != TokenChanges() || keys.rounds_to_32 || keys.shrinks || !config.data.eot_tokens.empty();
}

std::optional<TokenizerDefinition> read_base_tokenizer(const Config& config, const BaseModel& model) {
  const TokenizerFolder folder{model.folder, &model.companion_files};
  if (!needs_token_ids(config, folder)) return readable_tokenizer(folder);
  if (!model.companion_files.contains(std::string(tokenizer_json_name))) {
    throw InputError(
        "{} is missing, and the keys for tokens and resizing need it; add it to the model's folder",
        folder.origin(tokenizer_json_name));
  }
  return TokenizerDefinition(folder);
}

// A checkpoint's tensors cannot grow, and nothing is padded in training.
void drop_pad_token_without_row(TokenizerDefinition& tokenizer, BaseModel& model, const Notify& notify) {
  std::map<std::string, std::string>& named = model.token_changes.named;
  if (!named.contains("pad_token")) return;
  TokenizerDefinition changed = tokenizer;
  changed.apply(model.token_changes);
  const std::string& pad = named.at("pad_token");
  if (changed.json.find_token(pad) < model.stored_vocabulary ||
      std::ranges::count(tokens_in_use(model.token_changes), pad) > 0) {
    return;
  }
  notify(
      note("the checkpoint has no embedding for pad_token {}, so that token is not added", in_quotes(pad)));
  named.erase("pad_token");
  if (const auto end = changed.config.named_token("eos_token");
      end && !tokenizer.config.named_token("pad_token")) {
    named["pad_token"] = *end;
  }
}

// Applies the model's token_changes. Returns the tokens that they mention and the model has never learnt.
std::vector<int32_t> add_tokens(TokenizerDefinition& tokenizer, const BaseModel& model) {
  const TokenChanges& changes = model.token_changes;
  const std::vector<std::string> texts = tokens_in_use(changes);
  std::map<std::string, std::optional<int32_t>> old_ids;
  for (const std::string& text : texts) old_ids[text] = tokenizer.json.find_token(text);
  tokenizer.apply(changes);
  std::set<int32_t> added;
  for (const auto& [text, old_id] : old_ids) {
    const int32_t id = tokenizer.json.find_token(text).value_or(0);
    if (id != old_id || id >= model.stored_vocabulary) added.insert(id);
  }
  return {added.begin(), added.end()};
}

// axolotl grows the embedding for any token of the tokenizer. Where the config mentions none of those, that
// is only done if the rows can be trained and the tokenizer seems to be the model's own.
bool needs_more_rows(const Config& config, TokenizerJson& tokenizer, const TunedModel& model) {
  const int64_t stored = model.stored_vocabulary;
  const std::map<std::string, std::string>& named = model.token_changes.named;
  if (tokenizer.end_of_added_ids() <= stored) return false;
  if (!model.added_token_ids.empty() && model.added_token_ids.back() >= stored) return true;
  if (named.contains("pad_token") && tokenizer.find_token(named.at("pad_token")) >= stored) return true;
  return !config.adapter.enabled && !resumes_stored_size(config, model) && tokenizes_text(config) &&
         tokenizer.vocabulary_size() <= stored;
}

int64_t choose_rows(const Config& config, TokenizerJson& tokenizer, const TunedModel& model) {
  const VocabularySection& keys = config.vocabulary;
  if (!keys.rounds_to_32 && !keys.shrinks && !needs_more_rows(config, tokenizer, model)) {
    return model.stored_vocabulary;
  }
  const int64_t rows = round_up(tokenizer.end_of_ids(), keys.rounds_to_32 ? 32 : 1);
  return keys.shrinks ? rows : std::max(rows, model.stored_vocabulary);
}

void resize_to(int64_t rows, const Config& config, BaseModel& model, const Notify& notify) {
  const bool grows = rows > model.stored_vocabulary;
  const bool is_random = grows && (!config.vocabulary.mean_resizing || config.model.reinit_weights);
  model.resize({rows, is_random ? std::optional(model.spec.initial_deviation) : std::nullopt});
  notify(note("the vocabulary {} from {} to {} rows{}{}", grows ? "grows" : "shrinks",
              format_count(model.stored_vocabulary), format_count(rows),
              is_random ? ", and the new ones are random"
              : grows   ? ", and the new ones start at the mean of the others"
                        : "",
              config.adapter.enabled
                  ? fmt::format("; before PEFT loads the adapter, call resize_token_embeddings({})", rows)
                  : ""));
}

}  // namespace

std::optional<RunTokenizer> settle_vocabulary(const Config& config, TunedModel& model, const Notify& notify) {
  refuse_split_chats(config, model.folder);
  model.token_changes = config.vocabulary.changes;
  std::optional<TokenizerDefinition> tokenizer = read_base_tokenizer(config, model);
  if (!tokenizer) return std::nullopt;
  if (resumes_stored_size(config, model)) drop_pad_token_without_row(*tokenizer, model, notify);

  const std::vector<TokenizerJson::Entry> old_tokens = tokenizer->json.added_tokens();
  model.added_token_ids = add_tokens(*tokenizer, model);
  if (const int64_t rows = choose_rows(config, tokenizer->json, model); rows != model.stored_vocabulary) {
    resize_to(rows, config, model, notify);
  }
  const bool has_changed_tokens = tokenizer->json.added_tokens() != old_tokens;
  return RunTokenizer{std::move(*tokenizer), has_changed_tokens};
}

void require_adapters_vocabulary(const TunedModel& model) {
  if (!model.saved_adapter) return;
  const AdapterFiles& adapter = *model.saved_adapter;
  const auto is_of_tokens = [](const auto& entry) { return has_token_rows(entry.first); };
  const auto adapts_tokens = [](const std::string& module) { return has_token_rows(module + ".weight"); };
  if (adapter.token_rows.empty() && std::ranges::none_of(adapter.copies, is_of_tokens) &&
      std::ranges::none_of(adapter.modules, adapts_tokens)) {
    return;
  }
  const std::optional<TokenizerDefinition> own = readable_tokenizer({adapter.folder});
  std::optional<TokenizerDefinition> run = readable_tokenizer({model.folder, &model.companion_files});
  if (own && run) {
    for (const auto& [id, token] : own->json.added_tokens()) {
      if (run->json.find_token(token.content) == id) continue;
      throw InputError(
          "the adapter in lora_model_dir {} has {} as token {}, and this run does not; set tokens, "
          "special_tokens and added_tokens_overrides as they were for the adapter",
          adapter.folder.string(), in_quotes(token.content), id);
    }
  }
  const std::optional<std::string> record = read_base_record(local_files(), adapter.folder);
  if (!record) return;
  const std::optional<Resizing> trained = parse_resized_base_record(*record);
  if (trained == model.resizing) return;
  throw InputError(
      "the adapter in lora_model_dir {} was trained with a vocabulary of {} rows{}; set tokens, "
      "resize_token_embeddings_to_32x, shrink_embeddings and mean_resizing_embeddings as they were for it",
      adapter.folder.string(), format_count(trained ? trained->rows : model.stored_vocabulary),
      trained && trained->deviation ? ", of which the new ones were random" : "");
}

void require_new_tokens_to_train(const TunedModel& model, const Notify& notify) {
  const DecoderParameters& parameters = model.parameters;
  const auto leaves_untrained = [&](const auto& module) {
    if (module.adapter || !module.weight.frozen) return false;
    return std::ranges::any_of(model.added_token_ids, [&](int32_t id) {
      return !module.trained_rows || !module.trained_rows->index_of_row.contains(id);
    });
  };
  const bool leaves_embedding = leaves_untrained(parameters.embedding);
  if (!leaves_embedding && !leaves_untrained(parameters.head)) return;
  const std::string& module = leaves_embedding ? parameters.embedding.name : parameters.head.name;
  const std::string problem = fmt::format(
      "this config adds tokens, but would not train their rows of {}, so the model cannot learn to {} them",
      module, leaves_embedding ? "read" : "write");
  // Whoever lists unfrozen_parameters has chosen the frozen tensors, and axolotl accepts that too.
  if (!model.spec.lora) return notify(warning("{}", problem));
  throw InputError(
      "{}; set lora_modules_to_save: [embed_tokens, lm_head], or for less memory "
      "peft_trainable_token_indices: {}",
      problem,
      parameters.is_tied() ? fmt::format("{}", model.added_token_ids)
                           : fmt::format("{{embed_tokens: {0}, lm_head: {0}}}", model.added_token_ids));
}

bool tokenizes_text(const Config& config) {
  return std::ranges::any_of(config.data.datasets,
                             [](const DatasetSource& source) { return source.type != RowType::tokenized; });
}

std::optional<TokenizerDefinition> readable_tokenizer(const TokenizerFolder& folder) {
  try {
    return TokenizerDefinition(folder);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

std::map<std::string, std::string> vocabulary_settings(const BaseModel& model) {
  if (!model.resizing) return {{resized_setting, "none"}};
  return {{resized_setting, fmt::to_string(model.resizing->rows)},
          {"mean_resizing_embeddings", fmt::to_string(!model.resizing->deviation)}};
}

int64_t saved_vocabulary(const proto::Manifest& saved) {
  // DeepSpeed's checkpoints have no settings, and an adapter's may have no embedding.
  for (const proto::TensorRecord& tensor : saved.tensors()) {
    if (has_token_rows(tensor.name()) && tensor.shape_size() == 2) return tensor.shape(0);
  }
  return parse_number<int64_t>(setting_of(saved, resized_setting)).value_or(0);
}

}  // namespace zrun
