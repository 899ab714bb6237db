#include "data/tokenizer/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "core/error.h"
#include "core/text.h"

namespace zrun {
namespace {

std::string describe_error(int code) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

// The start of `rest`, if it is something that the two libraries read differently.
std::optional<std::string_view> ambiguous_syntax(std::string_view rest, bool in_class) {
  for (const std::string_view syntax : {"&&", "\\h", "\\H", "\\v", "\\V", "\\Q"}) {
    if (rest.starts_with(syntax)) return syntax;
  }
  if (rest[0] >= '0' && rest[0] <= '9' && rest.substr(1).starts_with("}+")) return "{n}+";
  if (in_class && rest[0] == '[' && !rest.starts_with("[:")) return "[[";
  if (!in_class && rest.starts_with("(?") &&
      rest.substr(std::min(rest.find_first_not_of("ix", 2), rest.size())).starts_with('m')) {
    return "(?m";
  }
  return std::nullopt;
}

// PCRE2's \s includes U+180E, which Unicode and Oniguruma do not count as white space.
std::string translate(std::string_view pattern, std::string_view origin) {
  std::string result;
  int open_classes = 0;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const std::string_view rest = pattern.substr(i);
    if (const auto syntax = ambiguous_syntax(rest, open_classes > 0)) {
      throw InputError("{}: '{}' in the pattern {} is not supported, because PCRE2 gives it another meaning",
                       origin, *syntax, in_quotes(pattern));
    }
    if (rest.starts_with("\\s") || rest.starts_with("\\S")) {
      result += pattern[++i] == 's' ? "\\p{White_Space}" : "\\P{White_Space}";
    } else if (rest.starts_with("\\")) {
      result += pattern.substr(i++, 2);
    } else {
      result += rest[0];
      if (rest[0] == '[') ++open_classes;
      if (rest[0] == ']' && open_classes > 0) --open_classes;
    }
  }
  return result;
}

pcre2_match_data* match_data_of_thread() {
  thread_local const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> data(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  if (!data) throw std::bad_alloc();
  return data.get();
}

}  // namespace

struct Regex::Compiled {
  std::unique_ptr<pcre2_code, void (*)(pcre2_code*)> code{nullptr, pcre2_code_free};
  std::unique_ptr<pcre2_match_context, void (*)(pcre2_match_context*)> limits{
      pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

Regex::Regex(std::string_view pattern, Syntax syntax, std::string_view origin) {
  constexpr uint32_t most_backtracking_kibibytes = 16 * kibi;
  // \C could end a match inside a character.
  constexpr uint32_t pattern_options = PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
  const bool literal = syntax == Syntax::literal;
  const std::string source = literal ? std::string(pattern) : translate(pattern, origin);
  int error = 0;
  PCRE2_SIZE offset = 0;
  const auto compiled = std::make_shared<Compiled>();
  if (!compiled->limits) throw std::bad_alloc();
  pcre2_set_heap_limit(compiled->limits.get(), most_backtracking_kibibytes);
  compiled->code.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                                     PCRE2_UTF | (literal ? PCRE2_LITERAL : pattern_options), &error, &offset,
                                     nullptr));
  if (!compiled->code) {
    throw InputError("{}: the pattern {} is not supported: {}", origin, in_quotes(pattern),
                     describe_error(error));
  }
  pcre2_jit_compile(compiled->code.get(), PCRE2_JIT_COMPLETE);  // Where this fails, matching is only slower.
  compiled_ = compiled;
}

std::optional<Range> Regex::find(std::string_view text, int64_t from) const {
  if (from == std::ssize(text)) return std::nullopt;
  pcre2_match_data* data = match_data_of_thread();
  const auto match = [&](uint32_t options) {
    return pcre2_match(compiled_->code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                       PCRE2_NO_UTF_CHECK | options, data, compiled_->limits.get());
  };
  int result = match(0);
  if (result == PCRE2_ERROR_JIT_STACKLIMIT) result = match(PCRE2_NO_JIT);
  if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (result < 0) {
    throw InputError("the tokenizer's pattern gave up on this text: {}", describe_error(result));
  }
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(data);
  if (bounds[0] == text.size()) return std::nullopt;
  if (bounds[0] >= bounds[1]) {
    throw InputError(
        "the tokenizer's pattern matches an empty string before {}, which is not supported; use a "
        "pre-tokenized dataset",
        in_quotes(text.substr(bounds[0])));
  }
  return Range{static_cast<int64_t>(bounds[0]), static_cast<int64_t>(bounds[1])};
}

}  // namespace zrun
