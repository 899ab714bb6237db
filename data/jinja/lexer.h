#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace zrun::jinja {

// A symbol is an operator, a bracket, or one of {{ }} {% %}.
enum class TokenKind { text, symbol, name, string, integer, real, end };

struct Token {
  TokenKind kind;
  int line;
  std::string text;  // A string's escapes are decoded.
};

// Drops comments and the white space that trim_blocks, lstrip_blocks and "-" remove. The last token is `end`.
std::vector<Token> split_into_tokens(std::string_view source);

}  // namespace zrun::jinja
