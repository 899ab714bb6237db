#pragma once

#include <array>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/json.h"

namespace zrun {

constexpr int64_t max_token_id = (int64_t{1} << 24) - 1;

// The `model` of a tokenizer.json: byte-level BPE. It remembers common words, so each thread needs its own.
class BytePairEncoder {
 public:
  explicit BytePairEncoder(const JsonFields& model);

  void encode(std::string_view word, std::vector<int32_t>& ids);

  // Each token's id by its raw bytes.
  const std::unordered_map<std::string, int32_t>& vocabulary() const { return vocabulary_; }

 private:
  struct Merge {
    int32_t rank;
    int32_t result;
  };

  void read_merges(const JsonFields& model);
  const Merge* find_merge(int32_t left, int32_t right) const;
  std::vector<int32_t> merge_bytes(std::string_view word) const;

  std::unordered_map<std::string, int32_t> vocabulary_;
  std::array<std::optional<int32_t>, 256> byte_ids_;
  std::unordered_map<uint64_t, Merge> merges_;
  bool whole_words_first_;
  std::unordered_map<std::string, std::vector<int32_t>> remembered_;
};

}  // namespace zrun
