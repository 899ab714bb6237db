#include "data/jinja/python_text.h"

#include <utf8proc.h>

#include <array>

#include "core/text.h"

namespace zrun::jinja {
namespace {

bool starts_character(char byte) { return (static_cast<unsigned char>(byte) & 0xc0U) != 0x80U; }

bool is_line_break(int32_t code_point) {
  return (code_point >= '\n' && code_point <= '\r') || (code_point >= 0x1c && code_point <= 0x1e) ||
         code_point == 0x85 || code_point == 0x2028 || code_point == 0x2029;
}

template <class Predicate>
std::string_view strip_characters(std::string_view text, Ends ends, const Predicate& is_unwanted) {
  while (ends != Ends::right && !text.empty() && is_unwanted(first_character(text))) {
    text.remove_prefix(first_character(text).size());
  }
  while (ends != Ends::left && !text.empty() && is_unwanted(last_character(text))) {
    text.remove_suffix(last_character(text).size());
  }
  return text;
}

// utf8proc maps one letter to one. Python turns some into several, and lowers a sigma by its place in the
// word.
int32_t change_letter(int32_t letter, Casing casing) {
  constexpr int32_t dotted_capital_i = 0x130;
  constexpr int32_t capital_sigma = 0x3a3;
  if (casing == Casing::lower) {
    if (letter != dotted_capital_i && letter != capital_sigma) return utf8proc_tolower(letter);
  } else {
    std::array<int32_t, 4> folded{};
    if (utf8proc_decompose_char(letter, folded.data(), folded.size(), UTF8PROC_CASEFOLD, nullptr) == 1) {
      return casing == Casing::upper ? utf8proc_toupper(letter) : utf8proc_totitle(letter);
    }
  }
  refuse_lacking("changing the case of " + in_quotes(encode_utf8(letter)));
}

}  // namespace

bool is_python_space(int32_t code_point) {
  if (code_point < 0x80) {
    return (code_point >= '\t' && code_point <= '\r') || (code_point >= 0x1c && code_point <= ' ');
  }
  return is_line_break(code_point) || utf8proc_category(code_point) == UTF8PROC_CATEGORY_ZS;
}

bool is_python_printable(int32_t code_point) {
  const utf8proc_category_t category = utf8proc_category(code_point);
  // The separators and the control characters come last, and the unassigned first.
  return code_point == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

std::string encode_utf8(int32_t code_point) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const auto size = static_cast<size_t>(utf8proc_encode_char(code_point, bytes.data()));
  return {reinterpret_cast<const char*>(bytes.data()), size};
}

std::string_view first_character(std::string_view text) {
  return text.substr(0, first_code_point(text).bytes);
}

std::string_view last_character(std::string_view text) {
  return text.substr(character_start(text, text.size() - 1));
}

size_t count_characters(Workspace& work, std::string_view text) {
  work.scan(text.size());
  size_t count = 0;
  for (const char byte : text) count += starts_character(byte) ? 1 : 0;
  return count;
}

size_t character_offset(Workspace& work, std::string_view text, size_t index) {
  size_t offset = 0;
  for (size_t seen = 0; offset < text.size(); ++offset) {
    if (starts_character(text[offset]) && seen++ == index) break;
  }
  work.scan(offset);
  return offset;
}

// Each comparison is charged to the budget, because a search can take quadratic time.
size_t find_text(Workspace& work, std::string_view text, std::string_view part, size_t from) {
  if (part.empty()) return from;
  for (;;) {
    const size_t start = text.find(part[0], from);
    work.scan(std::min(start, text.size()) - from + part.size());
    if (start == std::string_view::npos || text.substr(start).starts_with(part)) return start;
    from = start + 1;
  }
}

std::string_view strip_spaces(std::string_view text, Ends ends) {
  return strip_characters(text, ends, [](std::string_view character) {
    return is_python_space(first_code_point(character).value);
  });
}

std::string_view strip_text(Workspace& work, std::string_view text, const Value& characters, Ends ends) {
  if (characters.is(Kind::none)) {
    const std::string_view stripped = strip_spaces(text, ends);
    work.spend(text.size() - stripped.size());
    return stripped;
  }
  const std::string_view unwanted = as_string(characters);
  return strip_characters(text, ends, [&](std::string_view character) {
    return find_text(work, unwanted, character) != std::string_view::npos;
  });
}

Value replace_text(Workspace& work, std::string_view text, std::string_view old_part,
                   std::string_view new_part, int64_t limit) {
  Writer out(work);
  for (int64_t done = 0; done != limit; ++done) {
    size_t start = find_text(work, text, old_part);
    if (old_part.empty() && done > 0) {
      start = text.empty() ? std::string_view::npos : first_character(text).size();
    }
    if (start == std::string_view::npos) {
      if (done == 0) return text_value(text);
      break;
    }
    out.add(text.substr(0, start));
    // A replacement stands for the old text, which is lost only if nothing takes its place.
    if (new_part.empty() || old_part.empty()) {
      out.add(new_part);
    } else {
      out.add_in_place_of(text.substr(start, old_part.size()), new_part);
    }
    text.remove_prefix(start + old_part.size());
  }
  out.add(text);
  return out.keep();
}

std::vector<Value> split_lines(Workspace& work, std::string_view text) {
  work.spend(text.size());
  std::vector<Value> lines;
  size_t end = 0;
  while (end < text.size()) {
    const CodePoint character = first_code_point(text.substr(end));
    if (!is_line_break(character.value)) {
      end += character.bytes;
      continue;
    }
    work.spend_bytes(sizeof(Value));
    lines.push_back(text_value(text.substr(0, end)));
    text.remove_prefix(end + (text.substr(end).starts_with("\r\n") ? 2 : character.bytes));
    end = 0;
  }
  if (!text.empty()) lines.push_back(text_value(text));
  return lines;
}

Value change_case(Workspace& work, std::string_view text, Casing casing) {
  Writer out(work);
  while (!text.empty()) {
    const CodePoint character = first_code_point(text);
    out.add_in_place_of(text.substr(0, character.bytes), encode_utf8(change_letter(character.value, casing)));
    if (casing == Casing::capitalized) casing = Casing::lower;
    text.remove_prefix(character.bytes);
  }
  return out.keep();
}

Value escape_html(Workspace& work, const Value& text) {
  if (text.is(Kind::markup)) return text;
  Writer out(work);
  for (const char& byte : text.text()) {
    const std::string_view letter(&byte, 1);
    switch (byte) {
      case '&': out.add_in_place_of(letter, "&amp;"); break;
      case '<': out.add_in_place_of(letter, "&lt;"); break;
      case '>': out.add_in_place_of(letter, "&gt;"); break;
      case '"': out.add_in_place_of(letter, "&#34;"); break;
      case '\'': out.add_in_place_of(letter, "&#39;"); break;
      default: out.add(letter);
    }
  }
  return out.keep(Kind::markup);
}

}  // namespace zrun::jinja
