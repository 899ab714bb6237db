#include "data/split.h"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <charconv>
#include <map>

#include "core/error.h"
#include "core/text.h"
#include "data/source.h"

namespace zrun {
namespace {

using FilesBySplit = std::map<std::string, std::vector<std::string>>;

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

bool matches_path_pattern(const std::string& path, const std::string& pattern) {
  const size_t across = pattern.find("**");
  if (across == std::string::npos) return ::fnmatch(pattern.c_str(), path.c_str(), FNM_PATHNAME) == 0;
  // "**/" also stands for no folder.
  return ::fnmatch(pattern.c_str(), path.c_str(), 0) == 0 ||
         (pattern.substr(across).starts_with("**/") &&
          ::fnmatch(std::string(pattern).erase(across, 3).c_str(), path.c_str(), FNM_PATHNAME) == 0);
}

bool is_data_file(const std::string& path) {
  const std::string name = Path(path).filename();
  const std::string rooted = "/" + path;
  const bool hidden = rooted.find("/.") != std::string::npos ||
                      ("/" + Path(path).parent_path().string()).find("/__") != std::string::npos;
  return has_data_extension(path) && !hidden && name != "config.json" && name != "dataset_info.json" &&
         name != "dataset_infos.json" && name != "dataset_dict.json";
}

FilesBySplit by_shard_name(const std::vector<std::string>& paths) {
  FilesBySplit found;
  for (const std::string& path : paths) {
    if (!matches_path_pattern(path, "data/*-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]*.*")) {
      continue;
    }
    const std::string name = Path(path).filename();
    found[name.substr(0, name.rfind("-of-") - std::string_view("-00000").size())].push_back(path);
  }
  return found;
}

bool has_word(const std::string& text, std::string_view word) {
  constexpr std::string_view separators = "-._ 0123456789/";
  for (size_t at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) {
    const size_t end = at + word.size();
    if ((at == 0 || separators.find(text[at - 1]) != std::string_view::npos) &&
        (end == text.size() || separators.find(text[end]) != std::string_view::npos)) {
      return true;
    }
  }
  return false;
}

FilesBySplit by_keyword(const std::vector<std::string>& paths, bool in_folders) {
  const FilesBySplit keywords{{"train", {"train", "training"}},
                              {"validation", {"validation", "valid", "dev", "val"}},
                              {"test", {"test", "testing", "eval", "evaluation"}}};
  FilesBySplit found;
  for (const std::string& path : paths) {
    const std::string part = in_folders ? Path(path).parent_path() : Path(path).filename();
    for (const auto& [split, words] : keywords) {
      if (std::ranges::any_of(words, [&](const std::string& word) { return has_word(part, word); })) {
        found[split].push_back(path);
      }
    }
  }
  return found;
}

// A folder may also hold notes, or the same rows in a second format. Parquet wins a tie, and then JSON.
std::vector<std::string> of_commonest_format(const std::vector<std::string>& paths) {
  std::array<std::vector<std::string>, 4> by_format;
  for (const std::string& path : paths) {
    const std::string extension = to_lower_ascii(Path(path).extension().string());
    size_t format = extension == ".txt" ? 3 : 2;
    if (extension.starts_with(".j") || extension == ".ndjson") format = 1;
    by_format.at(extension == ".parquet" ? 0 : format).push_back(path);
  }
  return *std::ranges::max_element(by_format, {}, [](const auto& files) { return files.size(); });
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

std::vector<std::string> files_named_for(const std::string& split, const std::vector<std::string>& paths,
                                         std::string_view origin) {
  std::vector<std::string> data;
  std::ranges::copy_if(paths, std::back_inserter(data), is_data_file);
  if (data.empty()) {
    throw InputError("{} holds no JSON, JSON Lines, Parquet or text file; check its 'path'", origin);
  }
  FilesBySplit found = by_shard_name(data);
  if (found.empty()) found = by_keyword(data, true);
  if (found.empty()) found = by_keyword(data, false);
  if (found.empty()) found[Split{}.name] = data;
  if (const auto files = found.find(split); files != found.end()) return of_commonest_format(files->second);
  throw InputError("{} has no split {}; set 'split' to one of {}, or list its 'data_files'", origin,
                   in_quotes(split), fmt::join(std::views::keys(found), ", "));
}

// Only those that share the pattern's literal start are tried, so that a long list of files is no square.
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
