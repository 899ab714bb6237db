#pragma once

#include <array>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/json.h"
#include "core/text.h"
#include "data/tokenizer/integer_map.h"
#include "data/tokenizer/merge_queue.h"
#include "data/tokenizer/token_chain.h"

namespace zrun {

constexpr int64_t max_token_id = (int64_t{1} << 24) - 1;

// The `model` of a tokenizer.json. A word starts as a token for each letter, and neighbours are merged in the
// order of the model's list.
//
// SentencePiece's models take a whole text as one word. But a merge can only join two letters that meet in
// the middle of some entry of the list, so a word falls into short runs, which are merged apart and
// remembered.
class BytePairEncoder {
 public:
  enum class Letters { bytes, characters };

  // One thread's buffers and its cache of merged runs. Aligned, so that no two threads write to one cache
  // line.
  struct alignas(64) Workspace {
    struct alignas(64) RememberedRun {
      uint8_t text_bytes = 0;
      uint8_t id_count = 0;
      std::array<char, 86> text{};
      std::array<int32_t, 10> ids{};
    };

    TokenChain tokens;
    MergeQueue candidates;
    // A direct-mapped cache, allocated at its first use: a run evicts any other run with the same slot.
    std::vector<RememberedRun> remembered;
  };

  struct TextHash : std::hash<std::string_view> {
    using is_transparent = void;  // NOLINT(readability-identifier-naming): the standard library's name.
  };
  using Vocabulary = std::unordered_map<std::string, int32_t, TextHash, std::equal_to<>>;

  BytePairEncoder(const JsonFields& model, Letters letters);

  // Appends the word's ids, and `run_mark`, if there is one, after those of each run.
  void encode(std::string_view word, Workspace& workspace, std::vector<int32_t>& ids,
              std::optional<int32_t> run_mark) const;

  // Tokens are spelled as in the file here.
  const Vocabulary& vocabulary() const { return vocabulary_; }
  std::optional<int32_t> find(std::string_view token) const;

  // The bytes that a token stands for; nothing if no text can produce it.
  std::optional<std::string> text_of(std::string_view token) const;

 private:
  void read_vocabulary(const JsonFields& model);
  void read_fallbacks(const JsonFields& model);
  void read_merges(const JsonFields& model);
  std::optional<char> fallback_byte(std::string_view token) const;
  int32_t letter_of(int32_t character_in_token) const;
  CodePoint first_letter(std::string_view text) const;
  bool stay_apart(int32_t left_letter, int32_t right_letter) const;
  void encode_run(std::string_view run, Workspace& workspace, std::vector<int32_t>& ids) const;
  void spell_out(std::string_view run, Workspace& workspace) const;
  void merge(Workspace& workspace) const;

  Letters letters_;
  Vocabulary vocabulary_;
  Vocabulary whole_words_;  // By their text: the words that skip the merges.
  IntegerMap<int32_t> letter_ids_;
  IntegerMap<int32_t> merge_ranks_;     // By the pair of ids.
  std::vector<int32_t> merge_results_;  // By rank.

  // What becomes of a letter without a token: its bytes' tokens, else the unknown token, else nothing.
  std::array<std::optional<int32_t>, 256> fallback_ids_;
  std::optional<std::string> unknown_token_;
  bool fuses_unknown_;

  std::vector<bool> joined_pairs_;  // By a hash of two letters. A collision only makes a run longer.
  bool has_shared_ids_ = false;
  bool any_letter_can_end_a_run_ = false;  // Else only those with a token can.
};

}  // namespace zrun
