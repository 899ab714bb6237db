#include "hub_upload/api/patterns.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <clocale>

namespace zrun::hub {
namespace {

bool matches_wildcard(const std::string& path, const std::string& wildcard) {
  // Use UTF-8 on this thread, so that "?" matches one character whatever the program's locale.
  static const locale_t utf8 = ::newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  const locale_t before = ::uselocale(utf8);
  const bool fits = ::fnmatch(wildcard.c_str(), path.c_str(), FNM_NOESCAPE) == 0;
  ::uselocale(before);
  return fits;
}

}  // namespace

Patterns::Patterns(const std::vector<std::string>& patterns) {
  for (std::string pattern : patterns) {
    if (pattern.starts_with("./")) pattern.erase(0, 2);
    if (pattern.ends_with('/')) pattern += '*';
    if (pattern.find_first_of("*?[") == std::string::npos) {
      names_.insert(std::move(pattern));
    } else {
      wildcards_.push_back(std::move(pattern));
    }
  }
}

bool Patterns::match(const std::string& path) const {
  return names_.contains(path) || std::ranges::any_of(wildcards_, [&](const std::string& wildcard) {
           return matches_wildcard(path, wildcard);
         });
}

bool Patterns::match_all_in(const std::string& folder) const {
  return std::ranges::any_of(wildcards_, [&](const std::string& wildcard) {
    return wildcard.ends_with('*') && matches_wildcard(folder + "/", wildcard);
  });
}

std::string literal_pattern(std::string_view path) {
  std::string pattern;
  for (const char character : path) {
    const bool is_special = character == '*' || character == '?' || character == '[';
    pattern += is_special ? fmt::format("[{}]", character) : std::string(1, character);
  }
  return pattern;
}

}  // namespace zrun::hub
