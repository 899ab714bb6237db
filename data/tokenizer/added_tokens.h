#pragma once

#include <array>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "data/tokenizer/integer_map.h"

namespace zrun {

struct AddedToken {
  bool operator==(const AddedToken&) const = default;

  std::string content;
  int32_t id = 0;
  bool single_word = false;
  bool strips_left = false;
  bool strips_right = false;
  // The token is tokenized as ordinary text, but still hides the added tokens that overlap it.
  bool stays_text = false;
};

// Tokens that are found in the text before it is cut into words: the leftmost first, and there the longest.
class AddedTokens {
 public:
  // False if a different token has the same content, which must not be empty.
  bool add(const AddedToken& token);

  // Appends each token found to `ids`, and calls `between` in turn on the parts of `text` around them.
  void split(std::string_view text, std::vector<int32_t>& ids,
             const std::function<void(std::string_view)>& between) const;

 private:
  const AddedToken* longest_at_start(std::string_view text) const;

  // A tree of the contents, with node 0 as its root.
  IntegerMap<int32_t> children_;  // By node and byte.
  int32_t last_node_ = 0;
  IntegerMap<size_t> token_at_node_;

  std::vector<AddedToken> tokens_;
  std::array<bool, 256> is_first_byte_{};
};

}  // namespace zrun
