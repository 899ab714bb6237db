#include "runtime/config/relaxed_json.h"

#include <set>

#include "core/text.h"
#include "core/text_file.h"

namespace zrun {
namespace {

constexpr int64_t max_file_bytes = 1 * mebi;

// The bytes of the comment that starts `text`; 0 if none does, or if it never ends.
size_t comment_bytes(std::string_view text) {
  if (text.starts_with('#') || text.starts_with("//")) return std::min(text.find('\n'), text.size());
  const size_t end = text.starts_with("/*") ? text.find("*/", 2) : std::string_view::npos;
  return end == std::string_view::npos ? 0 : end + 2;
}

// Spaces take their place, so that the parser's lines and columns stay right.
void blank_comments_and_trailing_commas(std::string& text) {
  char* last_token = nullptr;
  for (size_t at = 0; at < text.size(); ++at) {
    const std::string_view rest = std::string_view(text).substr(at);
    if (const size_t bytes = comment_bytes(rest); bytes > 0) {
      std::ranges::replace_if(
          std::span(text).subspan(at, bytes), [](char letter) { return letter != '\n'; }, ' ');
      continue;
    }
    if (rest.starts_with("/*")) return;  // The parser will name its line.
    if (rest[0] == ' ' || rest[0] == '\t' || rest[0] == '\n') continue;
    if ((rest[0] == '}' || rest[0] == ']') && last_token != nullptr && *last_token == ',') *last_token = ' ';
    last_token = &text[at];
    if (rest[0] == '"') at = closing_quote(text, at);
  }
}

std::vector<std::string> repeated_keys(const std::string& valid_json) {
  std::vector<std::set<std::string>> open_objects;
  std::vector<std::string> repeated;
  std::ignore = Json::parse(valid_json, [&](int /*depth*/, Json::parse_event_t event, Json& parsed) {
    if (event == Json::parse_event_t::object_start) open_objects.emplace_back();
    if (event == Json::parse_event_t::object_end) open_objects.pop_back();
    if (event == Json::parse_event_t::key && !open_objects.back().insert(parsed.get<std::string>()).second) {
      repeated.push_back(parsed.get<std::string>());
    }
    return true;
  });
  return repeated;
}

}  // namespace

Json read_relaxed_json(const Path& path, std::vector<std::string>& faults) {
  std::string text = read_text_file(path, max_file_bytes);
  blank_comments_and_trailing_commas(text);
  Json root = parse_json(text, path.string());
  require_json_object(root, path.string());
  for (const std::string& key : repeated_keys(text)) {
    faults.push_back(fmt::format("{}: {} is set twice; keep one", path.string(), in_quotes(key)));
  }
  return root;
}

}  // namespace zrun
