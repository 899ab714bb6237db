#include "checkpoint/name_pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "core/error.h"
#include "core/text.h"

namespace zrun {

NamePattern::NamePattern(const std::string& pattern, std::string origin, Extent extent)
    : origin_(std::move(origin)) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                            PCRE2_ANCHORED | (extent == Extent::whole ? PCRE2_ENDANCHORED : 0), &error,
                            &offset, nullptr),
              pcre2_code_free);
  if (!code_) {
    throw InputError("{} must be made of valid regular expressions, but has {}", origin_, in_quotes(pattern));
  }
}

std::optional<std::string> NamePattern::match(const std::string& name) const {
  const auto* code = static_cast<const pcre2_code*>(code_.get());
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> data(
      pcre2_match_data_create_from_pattern(code, nullptr), pcre2_match_data_free);
  const int groups =
      pcre2_match(code, reinterpret_cast<PCRE2_SPTR>(name.data()), name.size(), 0, 0, data.get(), nullptr);
  if (groups == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (groups < 0) throw InputError("{} takes too long to match {}; simplify it", origin_, in_quotes(name));
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(data.get());
  return groups > 1 && bounds[2] < bounds[3] ? name.substr(bounds[2], bounds[3] - bounds[2]) : "";
}

}  // namespace zrun
