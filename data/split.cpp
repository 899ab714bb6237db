#include "data/split.h"

#include <fnmatch.h>

#include <charconv>

#include "core/text.h"

namespace zrun {
namespace {

bool parse_bound(std::string_view text, std::optional<Split::Bound>& bound) {
  constexpr int64_t most_rows = int64_t{1} << 48;
  std::string digits(trim(text));
  std::erase(digits, '_');
  if (digits.empty()) return true;
  Split::Bound& own = bound.emplace(Split::Bound{});
  own.is_percent = digits.ends_with('%');
  const char* last = digits.data() + digits.size() - (own.is_percent ? 1 : 0);
  const auto [end, error] = std::from_chars(digits.data(), last, own.value);
  const int64_t most = own.is_percent ? 100 : most_rows;
  return error == std::errc{} && end == last && own.value >= -most && own.value <= most;
}

std::optional<Split> parse_split(std::string_view text) {
  const size_t bracket = text.find('[');
  Split split{.text = std::string(text), .name = std::string(text.substr(0, bracket))};
  if (split.name.empty() || split.name.find_first_of("]:%/ \t\n") != std::string::npos) return std::nullopt;
  if (bracket == std::string_view::npos) return split;
  const size_t colon = text.find(':', bracket);
  if (colon == std::string_view::npos || !text.ends_with(']') ||
      !parse_bound(text.substr(bracket + 1, colon - bracket - 1), split.from) ||
      !parse_bound(text.substr(colon + 1, text.size() - colon - 2), split.to)) {
    return std::nullopt;
  }
  if (split.from && split.to && split.from->is_percent != split.to->is_percent) return std::nullopt;
  return split;
}

}  // namespace

Range Split::rows(const std::function<int64_t()>& count_rows) const {
  const auto is_relative = [](const std::optional<Bound>& bound) {
    return bound && (bound->is_percent || bound->value < 0);
  };
  const int64_t count =
      is_relative(from) || is_relative(to) ? count_rows() : std::numeric_limits<int64_t>::max();
  const auto place = [&](Bound bound) {
    // Python's round(), whose ties go to even.
    const int64_t row =
        bound.is_percent
            ? static_cast<int64_t>(std::nearbyint(static_cast<double>(bound.value * count) / 100))
            : bound.value;
    return std::clamp<int64_t>(row < 0 ? count + row : row, 0, count);
  };
  const int64_t first = from ? place(*from) : 0;
  return {first, std::max(first, to ? place(*to) : count)};
}

std::optional<std::vector<Split>> parse_splits(std::string_view text) {
  constexpr size_t most_terms = 64;
  std::vector<Split> splits;
  for (size_t plus = 0; plus != std::string_view::npos; text.remove_prefix(plus + 1)) {
    plus = text.find('+');
    std::optional<Split> split = parse_split(trim(text.substr(0, plus)));
    if (!split || splits.size() == most_terms) return std::nullopt;
    splits.push_back(std::move(*split));
  }
  return splits;
}

bool matches_path_pattern(const std::string& path, const std::string& pattern) {
  const size_t across = pattern.find("**");
  if (across == std::string::npos) return ::fnmatch(pattern.c_str(), path.c_str(), FNM_PATHNAME) == 0;
  // "**/" also stands for no folder.
  return ::fnmatch(pattern.c_str(), path.c_str(), 0) == 0 ||
         (pattern.substr(across).starts_with("**/") &&
          ::fnmatch(std::string(pattern).erase(across, 3).c_str(), path.c_str(), FNM_PATHNAME) == 0);
}

// Only paths that start with the pattern's literal prefix are tried, which avoids quadratic time on long
// lists.
std::vector<std::string> paths_matching(const std::vector<std::string>& sorted_paths,
                                        const std::string& pattern) {
  const std::string start = pattern.substr(0, pattern.find_first_of("*?[\\"));
  std::vector<std::string> found;
  for (auto path = std::ranges::lower_bound(sorted_paths, start);
       path != sorted_paths.end() && path->starts_with(start); ++path) {
    if (*path == pattern || matches_path_pattern(*path, pattern)) found.push_back(*path);
  }
  return found;
}

}  // namespace zrun
