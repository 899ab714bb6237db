#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/added_tokens.h"
#include "data/byte_pair_encoder.h"
#include "data/pre_tokenizer.h"

namespace zrun {

// What a model folder says about its tokenizer, not yet parsed, because a cached dataset does not need that.
struct TokenizerFiles {
  static TokenizerFiles read(const Path& model_folder);
  std::string sha256() const;

  Path path;
  std::string json;
  Json end_token;  // Its text or its id; null if the folder names none.
};

// Gives the ids that the `tokenizers` library gives, for byte-level BPE. Each thread needs its own.
class Tokenizer {
 public:
  explicit Tokenizer(const TokenizerFiles& files);

  // Appends the ids of valid UTF-8, without prefix() and suffix().
  void encode(std::string_view text, std::vector<int32_t>& ids);

  // What the post-processor puts around a text.
  const std::vector<int32_t>& prefix() const { return prefix_; }
  const std::vector<int32_t>& suffix() const { return suffix_; }
  int32_t end_token() const { return end_token_; }

  // A token's raw bytes; empty for an unknown id.
  std::string_view spelling(int32_t id) const;

 private:
  Tokenizer(const TokenizerFiles& files, const JsonFields& fields);
  void read_added_tokens(const JsonFields& fields);
  void read_template(const JsonFields& step);
  void set_spelling(int32_t id, const std::string& bytes);
  int32_t find_end_token(const TokenizerFiles& files) const;

  PreTokenizer pre_tokenizer_;
  Normalizer normalizer_;
  BytePairEncoder model_;
  AddedTokens raw_tokens_;
  AddedTokens normalized_tokens_;
  std::vector<std::string> spellings_;
  std::vector<int32_t> prefix_;
  std::vector<int32_t> suffix_;
  int32_t end_token_ = 0;
};

}  // namespace zrun
