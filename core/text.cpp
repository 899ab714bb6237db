#include "core/text.h"

#include <fmt/format.h>
#include <utf8proc.h>

#include <array>
#include <cctype>
#include <cmath>
#include <numeric>
#include <vector>

namespace zrun {
namespace {

bool is_hidden(int32_t code_point) {
  constexpr int32_t zero_width_non_joiner = 0x200c;
  constexpr int32_t zero_width_joiner = 0x200d;
  // The joiners are ordinary spelling in Persian, Indic scripts and emoji.
  if (code_point == zero_width_non_joiner || code_point == zero_width_joiner) return false;
  const utf8proc_category_t category = utf8proc_category(code_point);
  return category == UTF8PROC_CATEGORY_CC || category == UTF8PROC_CATEGORY_CF ||
         category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP ||
         (category == UTF8PROC_CATEGORY_ZS && code_point != ' ' && code_point != 0x3000);
}

int columns_of(int32_t code_point) {
  constexpr int32_t emoji_selector = 0xfe0f;  // It widens the symbol before it.
  return code_point == emoji_selector ? 1 : utf8proc_charwidth(code_point);
}

size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replaced = diagonal + (letter == to[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

CodePoint first_code_point(std::string_view text) {
  int32_t value = 0;
  const auto bytes =
      utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &value);
  return bytes > 0 ? CodePoint{value, static_cast<size_t>(bytes)} : CodePoint{-1, 1};
}

size_t character_start(std::string_view text, size_t offset) {
  while (offset > 0 && offset < text.size() && (static_cast<unsigned char>(text[offset]) & 0xc0U) == 0x80U) {
    --offset;
  }
  return offset;
}

std::optional<size_t> find_invalid_utf8(std::string_view text) {
  for (size_t offset = 0; offset < text.size();) {
    if (static_cast<unsigned char>(text[offset]) < 0x80U) {
      ++offset;
      continue;
    }
    const CodePoint character = first_code_point(text.substr(offset));
    if (character.value < 0) return offset;
    offset += character.bytes;
  }
  return std::nullopt;
}

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const CodePoint character = first_code_point(text);
    if (character.value < 0) {
      result += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    } else if (character.value != '\n' && is_hidden(character.value)) {
      result += character.value == '\t' ? "\\t" : fmt::format("\\u{:04x}", character.value);
    } else {
      result += text.substr(0, character.bytes);
    }
    text.remove_prefix(character.bytes);
  }
  return result;
}

std::string printable_line(std::string_view text) {
  std::string result;
  for (const char letter : printable(text)) {
    result += letter == '\n' ? std::string("\\n") : std::string(1, letter);
  }
  return result;
}

int64_t display_width(std::string_view text) {
  int64_t columns = 0;
  while (!text.empty()) {
    const CodePoint character = first_code_point(text);
    columns += character.value < 0 ? 1 : columns_of(character.value);
    text.remove_prefix(character.bytes);
  }
  return columns;
}

std::string shorten_to(std::string_view text, int64_t columns) {
  if (display_width(text) <= columns) return std::string(text);
  const std::string gap(std::clamp<int64_t>(columns, 0, 2), '.');
  const int64_t room = std::max<int64_t>(columns - std::ssize(gap), 0);
  std::string_view head = text.substr(0, 0);
  while (display_width(head) < room / 2) {
    const size_t longer = head.size() + first_code_point(text.substr(head.size())).bytes;
    if (display_width(text.substr(0, longer)) > room / 2) break;
    head = text.substr(0, longer);
  }
  std::string_view tail = text.substr(head.size());
  for (int64_t excess = display_width(head) + display_width(tail) - room; excess > 0;) {
    const size_t bytes = first_code_point(tail).bytes;
    excess -= display_width(tail.substr(0, bytes));
    tail.remove_prefix(bytes);
  }
  return fmt::format("{}{}{}", head, gap, tail);
}

std::string in_quotes(std::string_view text) {
  constexpr size_t longest_bytes = 100;
  const size_t kept = character_start(text, std::min(text.size(), longest_bytes));
  return fmt::format("'{}{}'", printable_line(text.substr(0, kept)), kept < text.size() ? "..." : "");
}

std::optional<std::string_view> nearest(std::string_view word, std::span<const std::string_view> candidates) {
  constexpr size_t longest_word = 100;
  if (word.size() > longest_word) return std::nullopt;
  const std::string lowered = to_lower_ascii(word);
  std::optional<std::string_view> best;
  size_t best_distance = std::max<size_t>(2, word.size() * 2 / 5) + 1;
  for (const std::string_view candidate : candidates) {
    const size_t distance = edit_distance(lowered, candidate);
    if (distance < best_distance) {
      best = candidate;
      best_distance = distance;
    }
  }
  return best;
}

bool is_among(std::string_view name, std::span<const std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return is_among(name, std::span(names));
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
  return text.substr(0, text.find_last_not_of(blanks) + 1);
}

std::string to_lower_ascii(std::string_view text) {
  std::string result(text);
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return result;
}

std::optional<int64_t> parse_bytes(std::string_view text) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc{}) return std::nullopt;
  std::string unit;
  for (const unsigned char letter : text.substr(end - text.data())) {
    if (letter != ' ') unit += static_cast<char>(std::tolower(letter));
  }
  if (!unit.empty() && unit != "b") {
    const size_t prefix = std::string_view("kmgt").find(unit[0]);
    const std::string rest = unit.substr(1);
    if (prefix == std::string_view::npos || (!rest.empty() && rest != "b" && rest != "i" && rest != "ib")) {
      return std::nullopt;
    }
    number *= std::pow(rest == "b" ? 1000 : 1024, prefix + 1);
  }
  return number >= 0 && number <= 0x1p60 ? std::optional(static_cast<int64_t>(number)) : std::nullopt;
}

std::string format_bytes(int64_t bytes) {
  if (bytes < kibi) return fmt::format("{} B", bytes);
  constexpr std::array units{"KiB", "MiB", "GiB", "TiB"};
  double value = static_cast<double>(bytes) / kibi;
  size_t unit = 0;
  for (; value >= kibi && unit + 1 < units.size(); ++unit) value /= kibi;
  return fmt::format("{:.1f} {}", value, units[unit]);
}

std::string format_count(int64_t count) { return fmt::format("{}", fmt::group_digits(count)); }

std::string format_count(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", format_count(count), noun, count == 1 ? "" : "s");
}

std::string format_duration(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

}  // namespace zrun
