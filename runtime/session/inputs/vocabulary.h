#pragma once

#include "checkpoint/manifest.h"
#include "data/tokenizer/tokenizer_definition.h"
#include "runtime/session/inputs/tuned_model.h"

// The tokens that a config adds, and the size of the embedding that follows from them.
namespace zrun {

struct RunTokenizer {
  TokenizerDefinition definition;
  bool has_changed_tokens = false;  // Whether its added tokens differ from those of base_model.
};

// Sets the token_changes and added_token_ids of `model`, and resizes it if need be. Returns nothing if the
// model has no tokenizer that zrun can read, and the config's keys need none.
std::optional<RunTokenizer> settle_vocabulary(const Config& config, TunedModel& model, const Notify& notify);

// Throws an InputError if the adapter of lora_model_dir has weights for tokens, and the run has other tokens
// or other new rows than it had. The model's companion_files must already hold the run's tokenizer.
void require_adapters_vocabulary(const TunedModel& model);

// Throws an InputError if the config adds tokens whose rows an adapter would leave untrained. The
// model's parameters must be final.
void require_new_tokens_to_train(const TunedModel& model, const Notify& notify);

bool tokenizes_text(const Config& config);

// Pre-tokenized data needs no tokenizer. Other data reports the error when it is read.
std::optional<TokenizerDefinition> readable_tokenizer(const TokenizerFolder& folder);

// What a checkpoint records about the resizing.
std::map<std::string, std::string> vocabulary_settings(const BaseModel& model);

// The value of VocabularySection::resumed_rows.
int64_t saved_vocabulary(const proto::Manifest& saved);

}  // namespace zrun
