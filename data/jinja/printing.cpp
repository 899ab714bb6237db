#include "data/jinja/printing.h"

#include "core/text.h"
#include "data/jinja/operators.h"
#include "data/jinja/python_text.h"

namespace zrun::jinja {
namespace {

// fmt picks the same digits as Python, and turns to an exponent at the same sizes.
std::string spell_number(const Value& number) {
  if (number.is(Kind::integer)) return std::to_string(number.integer);
  const std::string digits = fmt::format("{}", number.real);
  return digits.find_first_of(".e") == std::string::npos ? digits + ".0" : digits;
}

// The escapes return nothing for a character that stands for itself.
std::string python_escape(int32_t character, char quote) {
  if (character == quote || character == '\\') return {'\\', static_cast<char>(character)};
  if (character == '\n') return "\\n";
  if (character == '\r') return "\\r";
  if (character == '\t') return "\\t";
  if (is_python_printable(character)) return {};
  if (character <= 0xff) return fmt::format("\\x{:02x}", character);
  return character <= 0xffff ? fmt::format("\\u{:04x}", character) : fmt::format("\\U{:08x}", character);
}

std::string json_escape(int32_t character, char quote) {
  if (character == quote || character == '\\') return {'\\', static_cast<char>(character)};
  if (character >= ' ') return {};
  const size_t index = std::string_view("\b\f\n\r\t").find(static_cast<char>(character));
  if (index != std::string_view::npos) return {'\\', "bfnrt"[index]};
  return fmt::format("\\u{:04x}", character);
}

std::string ascii_json_escape(int32_t character, char quote) {
  if (character <= '~') return json_escape(character, quote);
  if (character <= 0xffff) return fmt::format("\\u{:04x}", character);
  const int32_t beyond = character - 0x10000;
  return fmt::format("\\u{:04x}\\u{:04x}", 0xd800 + beyond / 0x400, 0xdc00 + beyond % 0x400);
}

void print_quoted(Writer& out, std::string_view text, char quote, std::string (*escape)(int32_t, char)) {
  out.work().spend(text.size());
  out.add({&quote, 1});
  size_t plain_bytes = 0;
  while (plain_bytes < text.size()) {
    const CodePoint character = first_code_point(text.substr(plain_bytes));
    const std::string escaped = escape(character.value, quote);
    if (escaped.empty()) {
      plain_bytes += character.bytes;
      continue;
    }
    out.add(text.substr(0, plain_bytes));
    out.add_in_place_of(text.substr(plain_bytes, character.bytes), escaped);
    text.remove_prefix(plain_bytes + character.bytes);
    plain_bytes = 0;
  }
  out.add(text);
  out.add({&quote, 1});
}

void print_repr(Writer& out, const Value& value);

void print_members(Writer& out, const Value& container, std::string_view opening, std::string_view closing) {
  const Descent descent = out.work().enter_value();
  out.add(opening);
  for (size_t index = 0; index < container.size; ++index) {
    if (index > 0) out.add(", ");
    print_repr(out, container.items[index]);
    if (!container.is(Kind::dict)) continue;
    out.add(": ");
    print_repr(out, container.dict_values()[index]);
  }
  out.add(closing);
}

void print_repr(Writer& out, const Value& value) {
  switch (value.kind) {
    case Kind::undefined: return out.add("Undefined");
    case Kind::none: return out.add("None");
    case Kind::boolean: return out.add(is_true(value) ? "True" : "False");
    case Kind::integer:
    case Kind::real: return out.add(spell_number(value));
    case Kind::string: {
      const auto holds = [&](char quote) { return value.text().find(quote) != std::string_view::npos; };
      return print_quoted(out, value.text(), holds('\'') && !holds('"') ? '"' : '\'', python_escape);
    }
    case Kind::list: return print_members(out, value, "[", "]");
    case Kind::tuple: return print_members(out, value, "(", value.size == 1 ? ",)" : ")");
    case Kind::dict: return print_members(out, value, "{", "}");
    default: refuse_lacking("printing " + describe_kind(value));
  }
}

void start_json_line(Writer& out, const JsonStyle& style, int level) {
  if (!style.indent) return;
  out.add("\n");
  for (int step = 0; step < level; ++step) out.add(*style.indent);
}

void print_json_key(Writer& out, const Value& key, const JsonStyle& style) {
  if (!key.is_text() && !key.is_number() && !key.is(Kind::none)) refuse_kind(key, "a key that JSON can hold");
  const std::string_view quote = key.is_text() ? "" : "\"";
  out.add(quote);
  print_json(out, key, style);
  out.add(quote);
  out.add(style.after_key);
}

void print_json_members(Writer& out, const Value& container, const JsonStyle& style, int level) {
  const Descent descent = out.work().enter_value();
  const bool is_dict = container.is(Kind::dict);
  std::vector<size_t> order;
  if (is_dict && style.sorts_keys) order = sorted_order(out.work(), container.span(), false);
  out.add(is_dict ? "{" : "[");
  for (size_t place = 0; place < container.size; ++place) {
    const size_t index = order.empty() ? place : order[place];
    if (place > 0) out.add(style.after_item);
    start_json_line(out, style, level + 1);
    if (is_dict) print_json_key(out, container.items[index], style);
    print_json(out, is_dict ? container.dict_values()[index] : container.items[index], style, level + 1);
  }
  if (container.size > 0) start_json_line(out, style, level);
  out.add(is_dict ? "}" : "]");
}

}  // namespace

void print_value(Writer& out, const Value& value) {
  if (value.is_text()) {
    out.add(value.text());
  } else if (!value.is(Kind::undefined)) {
    print_repr(out, value);
  }
}

std::string_view to_text(Workspace& work, const Value& value) {
  if (value.is_text()) return value.text();
  Writer out(work);
  print_value(out, value);
  return out.keep().text();
}

void print_json(Writer& out, const Value& value, const JsonStyle& style, int level) {
  switch (value.kind) {
    case Kind::none: return out.add("null");
    case Kind::boolean: return out.add(is_true(value) ? "true" : "false");
    case Kind::integer:
    case Kind::real: return out.add(spell_number(value));
    case Kind::string:
    case Kind::markup:
      return print_quoted(out, value.text(), '"', style.ascii_only ? ascii_json_escape : json_escape);
    case Kind::list:
    case Kind::tuple:
    case Kind::dict: return print_json_members(out, value, style, level);
    default: refuse_kind(value, "a value that JSON can hold");
  }
}

}  // namespace zrun::jinja
