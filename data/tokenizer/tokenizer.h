#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "data/tokenizer/byte_pair_encoder.h"
#include "data/tokenizer/token_changes.h"

namespace zrun {

struct TokenizerDefinition;

// A model's tokenizer files. They are not parsed yet, because a cached dataset does not need that.
struct TokenizerFiles {
  static TokenizerFiles read(const Path& model_folder, const TokenChanges& changes = {});
  static TokenizerFiles of(const TokenizerDefinition& definition);
  std::string sha256() const;  // A digest of everything that affects the token ids.

  Path path;
  std::string json;                    // With the tokens that only the folder's other files declare.
  Json end_token;                      // The EOS token's text or id. Null if the folder names none.
  bool splits_special_tokens = false;  // If true, special tokens in a text are tokenized as ordinary text.
  std::map<std::string, std::string> named_tokens;  // By names such as bos_token, for chat templates.
};

// Gives the ids that the `tokenizers` library gives, for BPE on bytes or in the manner of SentencePiece.
// Each thread needs its own copy. Copies share the tables, so those of an unused tokenizer are cheap.
class Tokenizer {
 public:
  explicit Tokenizer(const TokenizerFiles& files);
  static bool can_read(const TokenizerFiles& files);

  // Appends the ids of valid UTF-8, without prefix() and suffix().
  void encode(std::string_view text, std::vector<int32_t>& ids);

  // Like encode(), for text that continues after a cut. No prefix space is added.
  void encode_after_cut(std::string_view text, std::vector<int32_t>& ids);

  // Whether a cut between characters at byte `offset` leaves the ids as they are. It is judged from
  // cut_context_bytes() of text on either side, which must be there.
  bool can_cut(std::string_view text, size_t offset);
  size_t cut_context_bytes() const;

  // What the post-processor puts around a text.
  const std::vector<int32_t>& prefix() const;
  const std::vector<int32_t>& suffix() const;
  int32_t end_token() const;

  // An added token or an entry of the vocabulary, as tokenizer.json spells it.
  std::optional<int32_t> find_token(std::string_view content) const;

  bool is_added(int32_t id) const;

  // The bytes of text that a token stands for; empty for an unknown id.
  std::string_view spelling(int32_t id) const;

 private:
  struct Tables;

  std::shared_ptr<const Tables> tables_;
  BytePairEncoder::Workspace workspace_;
};

}  // namespace zrun
