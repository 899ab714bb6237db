#pragma once

#include "data/tokenizer/token_changes.h"
#include "data/tokenizer/tokenizer_config.h"

namespace zrun {

// All that a folder says about its tokenizer. `json` also holds what only the other files declare, so it
// alone decides the ids.
struct TokenizerDefinition {
  explicit TokenizerDefinition(const TokenizerFolder& folder);

  // New tokens get the ids that axolotl gives them. Throws an InputError for an override that has no place.
  void apply(const TokenChanges& changes);

  // Returns the files, by name, from which transformers 4 and 5 load exactly this tokenizer. The only chat
  // template in them is the one that tokenizer_config.json already had.
  std::map<std::string, std::string> files_to_save() const;

  // Like files_to_save(), but transformers still builds the class that the folder named, with these tokens.
  std::map<std::string, std::string> files_of_own_class() const;

  TokenizerJson json;
  TokenizerConfig config;
};

}  // namespace zrun
