#include "data/regex.h"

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

// PCRE2's \s includes U+180E, which Unicode and Oniguruma do not count as white space.
std::string translate(std::string_view pattern, std::string_view origin) {
  std::string result;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const std::string_view rest = pattern.substr(i);
    if (rest.starts_with("\\s") || rest.starts_with("\\S")) {
      result += pattern[++i] == 's' ? "\\p{White_Space}" : "\\P{White_Space}";
    } else if (rest.starts_with("\\")) {
      result += pattern.substr(i++, 2);
    } else if (rest.starts_with("&&") ||
               (rest[0] >= '0' && rest[0] <= '9' && rest.substr(1).starts_with("}+"))) {
      throw InputError("{}: {} in the pattern {} is not supported, because PCRE2 gives it another meaning",
                       origin, rest[0] == '&' ? "'&&'" : "'{n}+'", in_quotes(pattern));
    } else {
      result += rest[0];
    }
  }
  return result;
}

}  // namespace

struct Regex::Compiled {
  std::unique_ptr<pcre2_code, void (*)(pcre2_code*)> code{nullptr, pcre2_code_free};
  std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match{pcre2_match_data_create(1, nullptr),
                                                                       pcre2_match_data_free};
};

Regex::Regex(std::string_view pattern, Syntax syntax, std::string_view origin)
    : compiled_(std::make_shared<Compiled>()) {
  const bool literal = syntax == Syntax::literal;
  const std::string source = literal ? std::string(pattern) : translate(pattern, origin);
  int error = 0;
  PCRE2_SIZE offset = 0;
  compiled_->code.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                                      PCRE2_UTF | (literal ? PCRE2_LITERAL : PCRE2_UCP | PCRE2_MULTILINE),
                                      &error, &offset, nullptr));
  if (!compiled_->code) {
    throw InputError("{}: the pattern {} is not supported: {}", origin, in_quotes(pattern),
                     describe_error(error));
  }
  pcre2_jit_compile(compiled_->code.get(), PCRE2_JIT_COMPLETE);  // Where this fails, matching is only slower.
}

std::optional<Range> Regex::find(std::string_view text, int64_t from) const {
  const auto match = [&](uint32_t options) {
    return pcre2_match(compiled_->code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                       PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY | options, compiled_->match.get(), nullptr);
  };
  int result = match(0);
  if (result == PCRE2_ERROR_JIT_STACKLIMIT) result = match(PCRE2_NO_JIT);
  if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (result < 0) {
    throw InputError("the tokenizer's pattern gave up on this text: {}", describe_error(result));
  }
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(compiled_->match.get());
  return Range{static_cast<int64_t>(bounds[0]), static_cast<int64_t>(bounds[1])};
}

}  // namespace zrun
