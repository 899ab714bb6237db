#pragma once

#include "data/tokenizer/tokenizer_config.h"

namespace zrun {

// All that a folder says about its tokenizer. `json` also holds what only the other files declare, so it
// alone decides the ids.
struct TokenizerDefinition {
  explicit TokenizerDefinition(const TokenizerFolder& folder);

  // Whether `token` can become a named token without a change in the ids of any text.
  bool can_name(const std::string& token) const;

  // Returns the files, by name, from which transformers 4 and 5 load exactly this tokenizer. The only chat
  // template in them is the one that tokenizer_config.json already had.
  std::map<std::string, std::string> files_to_save() const;

  TokenizerJson json;
  TokenizerConfig config;
};

}  // namespace zrun
