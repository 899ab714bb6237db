#pragma once

#include "data/tokenizer/tokenizer_config.h"

namespace zrun {

// All that a folder says about its tokenizer. `json` also holds what only the other files declare, so it
// alone decides the ids.
struct TokenizerDefinition {
  explicit TokenizerDefinition(const TokenizerFolder& folder);

  // Whether `token` can become a named token without a change in the ids of any text.
  bool can_name(const std::string& token) const;

  // By name, the files from which transformers 4 and 5 load this very tokenizer. They hold no chat template
  // but the one that tokenizer_config.json had.
  std::map<std::string, std::string> files_to_save() const;

  TokenizerJson json;
  TokenizerConfig config;
};

}  // namespace zrun
