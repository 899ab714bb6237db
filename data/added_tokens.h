#pragma once

#include <array>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "core/numbers.h"

namespace zrun {

struct AddedToken {
  std::string content;
  int32_t id = 0;
  bool single_word = false;
  bool strips_left = false;
  bool strips_right = false;
};

// Tokens that are found in the text before it is cut into words: the leftmost first, and there the longest.
class AddedTokens {
 public:
  void add(AddedToken token);

  // Appends each token found to `ids`, and calls `between` in turn on the text around them.
  void split(std::string_view text, std::vector<int32_t>& ids,
             const std::function<void(std::string_view)>& between) const;

 private:
  const AddedToken* longest_at_start(std::string_view text) const;

  std::array<std::vector<AddedToken>, 256> by_first_byte_;
};

}  // namespace zrun
