#include "data/added_tokens.h"

#include <utf8proc.h>

#include "core/text.h"

namespace zrun {
namespace {

int32_t character_before(std::string_view text, size_t offset) {
  return offset == 0 ? -1 : first_code_point(text.substr(character_start(text, offset - 1))).value;
}

int32_t character_at(std::string_view text, size_t offset) {
  return offset == text.size() ? -1 : first_code_point(text.substr(offset)).value;
}

bool is_white_space(int32_t character) {
  const utf8proc_category_t category = utf8proc_category(character);
  return (character >= '\t' && character <= '\r') || character == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

// Letters, marks, digits, letter-like numbers, connectors and joiners: \w in Unicode's regular expressions.
bool is_word_character(int32_t character) {
  const utf8proc_category_t category = utf8proc_category(character);
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
         category == UTF8PROC_CATEGORY_PC || character == 0x200c || character == 0x200d;
}

}  // namespace

void AddedTokens::add(AddedToken token) {
  if (token.content.empty()) return;
  auto& tokens = by_first_byte_.at(static_cast<unsigned char>(token.content[0]));
  const auto shorter = std::ranges::upper_bound(tokens, token.content.size(), std::greater{},
                                                [](const AddedToken& other) { return other.content.size(); });
  tokens.insert(shorter, std::move(token));
}

const AddedToken* AddedTokens::longest_at_start(std::string_view text) const {
  for (const AddedToken& token : by_first_byte_[static_cast<unsigned char>(text[0])]) {
    if (text.starts_with(token.content)) return &token;
  }
  return nullptr;
}

void AddedTokens::split(std::string_view text, std::vector<int32_t>& ids,
                        const std::function<void(std::string_view)>& between) const {
  size_t consumed = 0;
  for (size_t cursor = 0; cursor < text.size();) {
    const AddedToken* token = longest_at_start(text.substr(cursor));
    size_t begin = cursor;
    cursor += token != nullptr ? token->content.size() : 1;
    if (token == nullptr || (token->single_word && (is_word_character(character_before(text, begin)) ||
                                                    is_word_character(character_at(text, cursor))))) {
      continue;
    }
    while (token->strips_left && begin > consumed && is_white_space(character_before(text, begin))) {
      begin = character_start(text, begin - 1);
    }
    if (begin > consumed) between(text.substr(consumed, begin - consumed));
    ids.push_back(token->id);
    consumed = cursor;
    while (token->strips_right && is_white_space(character_at(text, consumed))) {
      consumed += first_code_point(text.substr(consumed)).bytes;
    }
  }
  if (consumed < text.size()) between(text.substr(consumed));
}

}  // namespace zrun
