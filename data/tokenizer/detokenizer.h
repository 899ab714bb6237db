#pragma once

#include <functional>
#include <span>
#include <unordered_map>
#include <unordered_set>

#include "data/tokenizer/tokenizer.h"

namespace zrun {

struct DecodeOptions {
  bool skips_special_tokens = true;
  // The ids follow other text, so a space at their start is not a prefix that the tokenizer has added.
  bool continues_text = false;
};

// Turns token ids into the text that the `tokenizers` library gives. An id without a token gives none.
class Detokenizer {
 public:
  // Throws an InputError for a decoder that zrun does not support.
  explicit Detokenizer(const TokenizerFiles& files);

  // The result is valid UTF-8.
  std::string decode(std::span<const int32_t> ids, DecodeOptions options = {}) const;

  // The start of decode() that no further ids can change, for showing text while it is generated.
  std::string decode_settled(std::span<const int32_t> ids, DecodeOptions options = {}) const;

 private:
  using Pieces = std::vector<std::string>;
  using Step = std::function<void(Pieces&, const DecodeOptions&)>;

  void add_step(const JsonFields& step);
  void add_metaspace_step(const JsonFields& step);
  Pieces pieces_of(std::span<const int32_t> ids, const DecodeOptions& options) const;
  std::string run_steps(Pieces pieces, const DecodeOptions& options) const;

  std::unordered_map<int32_t, std::string> tokens_;
  std::unordered_set<int32_t> special_ids_;
  std::vector<Step> steps_;
  bool has_decoder_ = false;
  bool joins_pieces_ = false;      // One of the steps so far joins all pieces into one.
  bool may_rewrite_text_ = false;  // A later token can change any earlier text.
};

}  // namespace zrun
