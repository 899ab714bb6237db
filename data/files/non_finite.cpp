#include "data/files/non_finite.h"

#include "core/json.h"
#include "core/text.h"
#include "data/columns.h"

namespace zrun {
namespace {

// With its quotes, or all of `json` if it does not end.
std::string_view leading_string(std::string_view json) {
  size_t end = 1;
  while (end < json.size() && json[end] != '"') end += json[end] == '\\' ? 2 : 1;
  return json.substr(0, end + 1);
}

std::string_view leading_non_finite(std::string_view json) {
  for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
    if (json.starts_with(word)) return word;
  }
  return {};
}

}  // namespace

void replace_non_finite(RawRow& row, const DatasetSource& source) {
  if (row.json.find("NaN") == std::string::npos && row.json.find("Infinity") == std::string::npos) return;
  std::string standard;
  std::string open_brackets;
  std::string_view last_string;
  std::string column;
  bool is_used = false;
  for (std::string_view rest = row.json; !rest.empty();) {
    if (const std::string_view word = leading_non_finite(rest); !word.empty()) {
      const bool is_missing_value = word == "NaN" && (open_brackets == "{" || open_brackets == "{[{");
      if (is_used && !is_missing_value) {
        throw InputError("{}: {} holds {}, which cannot be trained; write a finite number, a string or null",
                         row.origin, in_quotes(column), word);
      }
      standard += "null";
      rest.remove_prefix(word.size());
      continue;
    }
    const char letter = rest.front();
    if (letter == '"') last_string = leading_string(rest);
    if (letter == '{' || letter == '[') open_brackets += letter;
    if ((letter == '}' || letter == ']') && !open_brackets.empty()) open_brackets.pop_back();
    if (letter == ':' && open_brackets == "{") {
      // The row's parser reports a key that is invalid.
      const Json key = Json::parse(std::exchange(last_string, {}), nullptr, false);
      column = key.is_string() ? key.get<std::string>() : "";
      is_used = uses_column(source, column);
    }
    const size_t bytes = letter == '"' ? last_string.size() : 1;
    standard += rest.substr(0, bytes);
    rest.remove_prefix(bytes);
  }
  row.json = std::move(standard);
}

}  // namespace zrun
