#pragma once

#include <functional>
#include <span>
#include <unordered_map>

#include "data/tokenizer/tokenizer.h"

namespace zrun {

// Turns token ids into the text that the `tokenizers` library gives. Special tokens and ids without a token
// give none.
class Detokenizer {
 public:
  // Throws an InputError for a decoder that zrun does not support.
  explicit Detokenizer(const TokenizerFiles& files);

  // The result is valid UTF-8. With `continues_text` the ids follow other text, so a space at their start is
  // not a prefix that the tokenizer has added.
  std::string decode(std::span<const int32_t> ids, bool continues_text = false) const;

  // The start of decode() that no further ids can change, for showing text while it is generated.
  std::string decode_settled(std::span<const int32_t> ids, bool continues_text = false) const;

 private:
  using Pieces = std::vector<std::string>;
  using Step = std::function<void(Pieces&, bool continues_text)>;

  void add_step(const JsonFields& step);
  void add_metaspace_step(const JsonFields& step);
  Pieces pieces_of(std::span<const int32_t> ids) const;
  std::string run_steps(Pieces pieces, bool continues_text) const;

  std::unordered_map<int32_t, std::string> tokens_;  // Without the special ones.
  std::vector<Step> steps_;
  bool has_decoder_ = false;
  bool joins_pieces_ = false;      // One of the steps so far joins all pieces into one.
  bool may_rewrite_text_ = false;  // A later token can change any earlier text.
};

}  // namespace zrun
