#include "hub_upload/filters/gitignore.h"

#include <fnmatch.h>

#include <ranges>

#include "hub_upload/api/names.h"

namespace zrun::hub {
namespace {

// Tracks every position in the path that the pattern can reach so far, so that many "**" cost no more than
// one.
bool parts_match(const std::vector<std::string>& parts, const std::vector<std::string>& names) {
  std::vector<bool> reached(names.size() + 1);
  reached[0] = true;
  for (const std::string& part : parts) {
    std::vector<bool> next(reached.size());
    for (size_t place = 0; place < reached.size(); ++place) {
      if (part == "**") {
        next[place] = reached[place] || (place > 0 && next[place - 1]);
      } else if (place > 0 && reached[place - 1]) {
        next[place] = ::fnmatch(part.c_str(), names[place - 1].c_str(), 0) == 0;
      }
    }
    reached = std::move(next);
  }
  return reached.back();
}

}  // namespace

GitIgnore::GitIgnore(std::string_view text) {
  for (const auto letters : std::views::split(text, '\n')) {
    std::string_view line(letters.begin(), letters.end());
    if (line.ends_with('\r')) line.remove_suffix(1);
    while (line.ends_with(' ') && !line.ends_with("\\ ")) line.remove_suffix(1);
    if (line.starts_with('#')) continue;
    Rule rule{.is_negated = line.starts_with('!'), .needs_folder = line.ends_with('/')};
    if (rule.is_negated) line.remove_prefix(1);
    if (rule.needs_folder) line.remove_suffix(1);
    if (line.empty()) continue;
    if (line.find('/') == std::string_view::npos) rule.parts.emplace_back("**");
    if (line.starts_with('/')) line.remove_prefix(1);
    for (const std::string_view part : path_parts(line)) rule.parts.emplace_back(part);
    // A trailing "**" matches everything inside the folder, but not the folder itself.
    if (!rule.parts.empty() && rule.parts.back() == "**") rule.parts.emplace_back("*");
    rules_.push_back(std::move(rule));
  }
}

bool GitIgnore::ignores(std::string_view path, bool is_folder) const {
  const std::vector<std::string_view> parts = path_parts(path);
  const std::vector<std::string> names(parts.begin(), parts.end());
  for (const Rule& rule : std::views::reverse(rules_)) {
    if ((is_folder || !rule.needs_folder) && parts_match(rule.parts, names)) return !rule.is_negated;
  }
  return false;
}

}  // namespace zrun::hub
