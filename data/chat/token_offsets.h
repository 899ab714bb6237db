#pragma once

#include <map>

#include "data/tokenizer/tokenizer.h"

namespace zrun {

// Finds the tokens at byte offsets of a text. It is fastest for ascending offsets.
class TokenOffsets {
 public:
  // `tokens` are those of `text`. The text and the tokenizer must outlive it.
  TokenOffsets(std::string_view text, std::span<const int32_t> tokens, Tokenizer& tokenizer);

  // The first token that reaches beyond the offset.
  int64_t token_at(int64_t offset);
  // The count of tokens that start before it.
  int64_t tokens_before(int64_t offset);
  // The tokens that overlap the bytes, as in transformers' assistant mask.
  Range tokens_of(Range bytes);

 private:
  int64_t spelled_offset(int64_t offset);
  int64_t spelled_size(Range bytes);

  std::string_view text_;
  Tokenizer& tokenizer_;
  // A tokenizer may add spaces, drop them or normalize letters, so these are offsets in the decoded text.
  std::vector<int64_t> token_ends_;
  bool is_spelled_verbatim_ = true;
  std::map<int64_t, int64_t> known_offsets_{{0, 0}};
};

}  // namespace zrun
