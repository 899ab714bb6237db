#pragma once

#include <array>

#include "data/tokenizer/tokenizer_json.h"

namespace zrun {

// The named tokens that every tokenizer class knows, in the order in which transformers adds them.
constexpr auto standard_token_names = std::to_array<std::string_view>(
    {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"});

// The class that AutoTokenizer picks. All but `generic` build a tokenizer anew from the vocabulary.
enum class TokenizerClass { generic, llama, gpt2, gpt_neox, qwen2 };

// What the files beside tokenizer.json say about a tokenizer, read as transformers 5 reads them.
struct TokenizerConfig {
  // Without the folder's `tokenizer`, a name that the files leave out gets no default.
  static TokenizerConfig read(const TokenizerFolder& folder, const TokenizerJson* tokenizer);

  std::optional<std::string> named_token(std::string_view name) const;
  void name_token(std::string_view name, const DeclaredToken& token);
  bool is_set(std::string_view key) const { return fields.value(key, Json()) == true; }
  // If true, added_tokens.json and special_tokens_map.json are ignored.
  bool has_decoder() const { return fields.contains("added_tokens_decoder"); }

  Json fields;  // The contents of tokenizer_config.json.
  Json model;   // The contents of config.json.
  TokenizerClass tokenizer_class = TokenizerClass::generic;
  std::map<int64_t, DeclaredToken> numbered_tokens;  // By declared id, which may differ from the final one.
  std::vector<std::pair<std::string, DeclaredToken>> named_tokens;
  std::vector<DeclaredToken> extra_tokens;
  bool may_have_default_tokens = false;
};

}  // namespace zrun
