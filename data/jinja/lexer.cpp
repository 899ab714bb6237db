#include "data/jinja/program.h"

#include <charconv>
#include <optional>

#include "core/text.h"
#include "data/jinja/python_text.h"

namespace zrun::jinja {
namespace {

constexpr std::string_view decimal_digits = "0123456789";

bool is_ascii_digit(char letter) { return letter >= '0' && letter <= '9'; }

bool is_name_letter(char letter) {
  return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') || letter == '_' ||
         is_ascii_digit(letter);
}

// Every line end becomes a line feed, and the last one goes.
std::string with_plain_line_ends(std::string_view source) {
  std::string result;
  for (size_t offset = 0; offset < source.size(); ++offset) {
    if (!source.substr(offset).starts_with("\r\n")) result += source[offset] == '\r' ? '\n' : source[offset];
  }
  if (result.ends_with('\n')) result.pop_back();
  return result;
}

bool skip_prefix(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

// If `text` starts like "{%- word ", what follows that.
std::optional<std::string_view> after_tag_word(std::string_view text, std::string_view word) {
  if (!skip_prefix(text, "{%-") && !skip_prefix(text, "{%+") && !skip_prefix(text, "{%")) return std::nullopt;
  text = strip_spaces(text, Ends::left);
  if (!skip_prefix(text, word)) return std::nullopt;
  return strip_spaces(text, Ends::left);
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Token> run() {
    if (const std::optional<size_t> offset = find_invalid_utf8(source_)) {
      advance(*offset);
      refuse_at(line_, "the template is not UTF-8; convert it");
    }
    while (!rest_.empty()) {
      size_t start = rest_.find('{');
      while (start != std::string_view::npos && rest_.substr(start + 1, 1).find_first_of("{%#") != 0) {
        start = rest_.find('{', start + 1);
      }
      read_text(std::min(start, rest_.size()));
      if (!rest_.empty() && !read_raw_block()) read_tag();
    }
    add(TokenKind::end, "");
    return std::move(tokens_);
  }

 private:
  char peek(size_t ahead = 0) const { return ahead < rest_.size() ? rest_[ahead] : '\0'; }
  char previous() const {
    return rest_.size() < source_.size() ? source_[source_.size() - rest_.size() - 1] : '\n';
  }
  void add(TokenKind kind, std::string_view text) { tokens_.push_back({kind, line_, std::string(text)}); }

  std::string_view advance(size_t bytes) {
    const std::string_view passed = rest_.substr(0, bytes);
    for (const char letter : passed) line_ += letter == '\n' ? 1 : 0;
    rest_.remove_prefix(passed.size());
    return passed;
  }

  void advance_to(std::string_view tail) { advance(rest_.size() - tail.size()); }
  void skip_spaces() { advance_to(strip_spaces(rest_, Ends::left)); }

  // Reads the literal text that comes before the next tag or the end of the template.
  void read_text(size_t bytes) {
    std::string_view text = rest_.substr(0, bytes);
    if (peek(bytes + 2) == '-') {
      text = strip_spaces(text, Ends::right);
    } else if (bytes < rest_.size() && peek(bytes + 1) != '{' && peek(bytes + 2) != '+') {
      const size_t line_start = text.rfind('\n') + 1;
      const bool starts_line = line_start > 0 || previous() == '\n';
      if (starts_line && strip_spaces(text.substr(line_start), Ends::left).empty()) {
        text = text.substr(0, line_start);
      }
    }
    if (!text.empty()) add(TokenKind::text, text);
    advance(bytes);
  }

  // Passes `closing`, its sign and the white space that it removes, if it comes next.
  bool skip_closing(std::string_view closing) {
    const bool is_block = closing != "}}";
    const char sign = peek() == '-' || (peek() == '+' && is_block) ? peek() : '\0';
    const size_t sign_bytes = sign != '\0' ? 1 : 0;
    if (!rest_.substr(sign_bytes).starts_with(closing)) return false;
    advance(sign_bytes + closing.size());
    if (sign == '-') skip_spaces();
    if (sign == '\0' && is_block && peek() == '\n') advance(1);
    return true;
  }

  bool read_raw_block() {
    std::optional<std::string_view> tail = after_tag_word(rest_, "raw");
    if (!tail) return false;
    const bool strips = skip_prefix(*tail, "-");
    if (!skip_prefix(*tail, "%}")) return false;
    advance_to(strips ? strip_spaces(*tail, Ends::left) : *tail);
    for (size_t end = rest_.find("{%"); end != std::string_view::npos; end = rest_.find("{%", end + 1)) {
      tail = after_tag_word(rest_.substr(end), "endraw");
      if (!tail || !(tail->starts_with("%}") || tail->starts_with("-%}") || tail->starts_with("+%}"))) {
        continue;
      }
      read_text(end);
      advance_to(*tail);
      return skip_closing("%}");
    }
    refuse_syntax(line_, "'raw' has no 'endraw'");
  }

  void skip_comment() {
    const size_t end = rest_.find("#}");
    if (end == std::string_view::npos) refuse_syntax(line_, "a comment is not closed");
    advance(end > 0 && (peek(end - 1) == '-' || peek(end - 1) == '+') ? end - 1 : end);
    skip_closing("#}");
  }

  void read_tag() {
    const std::string_view opening = advance(2);
    if (peek() == '-' || peek() == '+') advance(1);
    if (opening == "{#") return skip_comment();
    add(TokenKind::symbol, opening);
    const int first_line = line_;
    const std::string_view closing = opening == "{{" ? "}}" : "%}";
    open_brackets_ = 0;
    for (;;) {
      skip_spaces();
      if (rest_.empty()) {
        refuse_syntax(first_line, in_quotes(opening) + " or a bracket after it is not closed");
      }
      const int line = line_;
      if (open_brackets_ == 0 && skip_closing(closing)) {
        return tokens_.push_back({TokenKind::symbol, line, std::string(closing)});
      }
      read_token();
    }
  }

  void read_token() {
    if (is_ascii_digit(peek())) return read_numeral();
    if (peek() == '"' || peek() == '\'') return read_string();
    size_t bytes = 0;
    while (is_name_letter(peek(bytes))) ++bytes;
    if (bytes > 0) return add(TokenKind::name, advance(bytes));
    for (const std::string_view symbol : {"//", "**", "==", "!=", "<=", ">="}) {
      if (rest_.starts_with(symbol)) return add(TokenKind::symbol, advance(2));
    }
    const auto is_one_of = [&](std::string_view letters) {
      return letters.find(peek()) != std::string_view::npos;
    };
    if (!is_one_of("+-*/%~<>=.:|,()[]{}")) {
      refuse_syntax(line_, "unexpected " + in_quotes(first_character(rest_)));
    }
    if (is_one_of("([{")) ++open_brackets_;
    if (is_one_of(")]}") && --open_brackets_ < 0) {
      refuse_syntax(line_, "unexpected " + in_quotes(rest_.substr(0, 1)));
    }
    add(TokenKind::symbol, advance(1));
  }

  void read_numeral() {
    const auto digits_end = [&](size_t from) {
      return std::min(rest_.find_first_not_of(decimal_digits, from), rest_.size());
    };
    const size_t whole_bytes = digits_end(0);
    size_t bytes = whole_bytes;
    if (previous() != '.') {  // In x.0.1 both numbers are indices.
      if (peek(bytes) == '.' && is_ascii_digit(peek(bytes + 1))) bytes = digits_end(bytes + 1);
      const size_t exponent = bytes + (peek(bytes + 1) == '+' || peek(bytes + 1) == '-' ? 2 : 1);
      if ((peek(bytes) == 'e' || peek(bytes) == 'E') && is_ascii_digit(peek(exponent))) {
        bytes = digits_end(exponent);
      }
    }
    if (is_name_letter(peek(bytes)) || (peek() == '0' && whole_bytes > 1)) {
      refuse_lacking("a number spelled like " + in_quotes(rest_.substr(0, bytes + 1)), line_);
    }
    add(bytes == whole_bytes ? TokenKind::integer : TokenKind::real, advance(bytes));
  }

  void read_string() {
    Token token{TokenKind::string, line_, ""};
    const std::string_view quote = advance(1);
    for (std::string_view letter = advance(1); letter != quote; letter = advance(1)) {
      if (letter.empty()) refuse_syntax(token.line, "a string is not closed");
      token.text += letter == "\\" ? read_escape() : std::string(letter);
    }
    tokens_.push_back(std::move(token));
  }

  std::string read_escape() {
    const char letter = peek();
    if (letter == 'N' || static_cast<unsigned char>(letter) >= 0x80U) {
      refuse_lacking("a backslash before " + in_quotes(first_character(rest_)), line_);
    }
    if (letter >= '0' && letter <= '7') return read_code_point(8, 1, 3);
    const size_t simple = std::string_view("abfnrtv\\'\"").find(letter);
    const size_t hex_digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    if (simple == std::string_view::npos && hex_digits == 0 && letter != '\n') return "\\";
    advance(1);
    if (hex_digits > 0) return read_code_point(16, hex_digits, hex_digits);
    return letter == '\n' ? "" : std::string(1, "\a\b\f\n\r\t\v\\'\""[simple]);
  }

  std::string read_code_point(int base, size_t fewest_digits, size_t most_digits) {
    const std::string_view digits = rest_.substr(0, most_digits);
    uint32_t code_point = 0;
    const size_t count =
        std::from_chars(digits.data(), digits.data() + digits.size(), code_point, base).ptr - digits.data();
    if (count < fewest_digits || code_point > 0x10ffff) {
      refuse_syntax(line_, "an escape in a string is malformed");
    }
    if (code_point >= 0xd800 && code_point <= 0xdfff) refuse_lacking("a surrogate in a string", line_);
    advance(count);
    return encode_utf8(static_cast<int32_t>(code_point));
  }

  std::string_view source_;
  std::string_view rest_;
  int line_ = 1;
  int open_brackets_ = 0;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> split_into_tokens(std::string_view source) {
  const std::string plain = with_plain_line_ends(source);
  return Lexer(plain).run();
}

}  // namespace zrun::jinja
