#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "core/numbers.h"

namespace zrun {

// A pattern from a tokenizer.json, which is written for Oniguruma, run by PCRE2.
class Regex {
 public:
  enum class Syntax { pattern, literal };

  // `origin` starts any error message.
  Regex(std::string_view pattern, Syntax syntax, std::string_view origin);

  // The first match at or after byte `from` of valid UTF-8. An empty one before the end is an error.
  std::optional<Range> find(std::string_view text, int64_t from) const;

 private:
  struct Compiled;
  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace zrun
