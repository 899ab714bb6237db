#include "data/tokenizer/added_tokens.h"

#include <utf8proc.h>

#include "core/error.h"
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

size_t skip_white_space(std::string_view text, size_t offset) {
  while (is_white_space(character_at(text, offset))) offset += first_code_point(text.substr(offset)).bytes;
  return offset;
}

}  // namespace

bool AddedTokens::add(const AddedToken& token) {
  int32_t node = 0;
  for (const unsigned char byte : token.content) {
    const uint64_t edge = pair_key(node, byte);
    if (children_.find(edge) == nullptr) children_.set(edge, ++last_node_);
    node = *children_.find(edge);
  }
  if (const size_t* known = token_at_node_.find(node)) return tokens_[*known] == token;
  token_at_node_.set(node, tokens_.size());
  tokens_.push_back(token);
  is_first_byte_[static_cast<unsigned char>(token.content[0])] = true;
  return true;
}

const AddedToken* AddedTokens::longest_at_start(std::string_view text) const {
  if (!is_first_byte_[static_cast<unsigned char>(text[0])]) return nullptr;
  const AddedToken* longest = nullptr;
  int32_t node = 0;
  for (const unsigned char byte : text) {
    const int32_t* child = children_.find(pair_key(node, byte));
    if (child == nullptr) break;
    node = *child;
    if (const size_t* index = token_at_node_.find(node)) longest = &tokens_[*index];
  }
  return longest;
}

void AddedTokens::split(std::string_view text, std::vector<int32_t>& ids,
                        const std::function<void(std::string_view)>& between) const {
  size_t consumed = 0;
  size_t white_space_end = 0;  // Kept, because tokens are also found inside stripped space.
  for (size_t cursor = 0; cursor < text.size();) {
    const AddedToken* token = longest_at_start(text.substr(cursor));
    size_t begin = cursor;
    cursor += token != nullptr ? token->content.size() : 1;
    if (token == nullptr || token->stays_text ||
        (token->single_word && (is_word_character(character_before(text, begin)) ||
                                is_word_character(character_at(text, cursor))))) {
      continue;
    }
    // The library drops such a token or fails, depending on the space that is left.
    if (token->strips_left && cursor <= consumed) {
      throw InputError(
          "the added token {} has lstrip and lies in space that the token before it strips, which is not "
          "supported; use a pre-tokenized dataset",
          in_quotes(token->content));
    }
    while (token->strips_left && begin > consumed && is_white_space(character_before(text, begin))) {
      begin = character_start(text, begin - 1);
    }
    if (begin > consumed) between(text.substr(consumed, begin - consumed));
    ids.push_back(token->id);
    if (token->strips_right) white_space_end = skip_white_space(text, std::max(cursor, white_space_end));
    consumed = token->strips_right ? white_space_end : cursor;
  }
  if (consumed < text.size()) between(text.substr(consumed));
}

}  // namespace zrun
