#pragma once

#include <algorithm>
#include <charconv>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/message.h"
#include "core/numbers.h"

namespace zrun {

struct CodePoint {
  int32_t value;  // Negative for a byte that is not UTF-8.
  size_t bytes;
};

// The character that starts non-empty `text`.
CodePoint first_code_point(std::string_view text);

// The start of the character that holds byte `offset`.
size_t character_start(std::string_view text, size_t offset);

// The offset of the first byte that is not UTF-8, if there is one.
std::optional<size_t> find_invalid_utf8(std::string_view text);

// Escapes what a terminal would act on or hide, apart from line feeds.
std::string printable(std::string_view text);

// Like printable(), but also escapes line feeds.
std::string printable_line(std::string_view text);

// The terminal columns that printable text takes.
int64_t display_width(std::string_view text);

// Shortens printable text to `columns` by cutting out its middle, because names tend to differ at the ends.
std::string shorten_to(std::string_view text, int64_t columns);

// Quotes a user's value for a message, after escaping and shortening it.
std::string in_quotes(std::string_view text);

// The candidate that `word` is probably a misspelling of.
std::optional<std::string_view> nearest(std::string_view word, std::span<const std::string_view> candidates);

bool is_among(std::string_view name, std::span<const std::string_view> names);
bool is_among(std::string_view name, std::initializer_list<std::string_view> names);

std::string_view trim(std::string_view text);
std::string to_lower_ascii(std::string_view text);

// Returns nullopt unless all of `text` is a number that the type can hold.
template <class Number>
std::optional<Number> parse_number(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc{} && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

// 80GiB, 1.5 TB, 512M (binary, as for Docker and Slurm), or a number of bytes.
std::optional<int64_t> parse_bytes(std::string_view text);

std::string format_bytes(int64_t bytes);                         // 1.5 GiB
std::string format_count(int64_t count);                         // 1,234,567
std::string format_count(int64_t count, std::string_view noun);  // 1 rank, 5 ranks
std::string format_duration(double seconds);                     // 4:05, 2:04:05

// Quotes an argument for a shell command that the user will copy.
inline std::string shell_word(const std::string& word) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("/._-").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  if (std::ranges::all_of(word, is_plain)) return word;
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
  return quoted + "'";
}

}  // namespace zrun
