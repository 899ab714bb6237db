#include "core/text.h"
#include "data/jinja/builtins.h"
#include "data/jinja/operators.h"
#include "data/jinja/printing.h"
#include "data/jinja/python_text.h"

namespace zrun::jinja {
namespace {

template <Ends Side>
Value method_strip(const Call& call) {
  return text_value(strip_text(call.work, call.subject.text(), call.get(0), Side));
}

template <Casing Wanted>
Value method_change_case(const Call& call) {
  return change_case(call.work, call.subject.text(), Wanted);
}

bool has_affix(const Call& call, const Value& affix, Ends side) {
  const std::string_view part = as_string(affix);
  call.work.scan(part.size());
  return side == Ends::left ? call.subject.text().starts_with(part) : call.subject.text().ends_with(part);
}

template <Ends Side>
Value method_has_affix(const Call& call) {
  const Value& affixes = call.at(0);
  for (const Value& affix : affixes.is(Kind::tuple) ? affixes.span() : Values(&affixes, 1)) {
    if (has_affix(call, affix, Side)) return boolean_value(true);
  }
  return boolean_value(false);
}

template <Ends Side>
Value method_remove_affix(const Call& call) {
  const size_t removed = has_affix(call, call.at(0), Side) ? call.at(0).size : 0;
  return text_value(
      call.subject.text().substr(Side == Ends::left ? removed : 0, call.subject.size - removed));
}

// The bytes from one end of the text to the nearest separator, or npos. An empty one stands for white space.
size_t bytes_before_separator(Workspace& work, std::string_view text, std::string_view separator, Ends side) {
  if (side == Ends::left && !separator.empty()) return find_text(work, text, separator);
  for (std::string_view rest = text; !rest.empty();) {
    work.scan(separator.size());
    const std::string_view character = side == Ends::left ? first_character(rest) : last_character(rest);
    if (separator.empty() ? is_python_space(first_code_point(character).value) : rest.ends_with(separator)) {
      return text.size() - rest.size();
    }
    rest = rest.substr(side == Ends::left ? character.size() : 0, rest.size() - character.size());
  }
  return std::string_view::npos;
}

Value split_from(const Call& call, Ends side) {
  const bool at_spaces = call.get(0).is(Kind::none);
  const std::string_view separator = at_spaces ? "" : as_string(call.at(0));
  if (!at_spaces && separator.empty()) refuse_misuse("the separator to split at is empty");
  const int64_t limit = as_integer(call.get(1, integer_value(-1)));
  std::vector<Value> parts;
  std::string_view rest = call.subject.text();
  for (;;) {
    if (at_spaces) rest = strip_text(call.work, rest, none_value(), side);
    const size_t size = std::ssize(parts) == limit ? std::string_view::npos
                                                   : bytes_before_separator(call.work, rest, separator, side);
    if (size == std::string_view::npos) break;
    call.work.spend_bytes(sizeof(Value));
    parts.push_back(text_value(rest.substr(side == Ends::left ? 0 : rest.size() - size, size)));
    const size_t taken = size + separator.size();
    rest = rest.substr(side == Ends::left ? taken : 0, rest.size() - taken);
  }
  if (!at_spaces || !rest.empty()) parts.push_back(text_value(rest));
  if (side == Ends::right) std::ranges::reverse(parts);
  return call.work.keep(Kind::list, parts);
}

Value method_splitlines(const Call& call) {
  return call.work.keep(Kind::list, split_lines(call.work, call.subject.text()));
}

Value method_replace(const Call& call) {
  return replace_text(call.work, call.subject.text(), as_string(call.at(0)), as_string(call.at(1)),
                      as_integer(call.get(2, integer_value(-1))));
}

Value method_find(const Call& call) {
  const std::string_view text = call.subject.text();
  const size_t offset = find_text(call.work, text, as_string(call.at(0)));
  if (offset == std::string_view::npos) return integer_value(-1);
  return integer_value(static_cast<int64_t>(count_characters(call.work, text.substr(0, offset))));
}

Value method_count_text(const Call& call) {
  const std::string_view text = call.subject.text();
  const std::string_view part = as_string(call.at(0));
  if (part.empty()) return integer_value(static_cast<int64_t>(count_characters(call.work, text)) + 1);
  int64_t count = 0;
  for (size_t offset = find_text(call.work, text, part); offset != std::string_view::npos; ++count) {
    offset = find_text(call.work, text, part, offset + part.size());
  }
  return integer_value(count);
}

Value method_join(const Call& call) {
  Writer out(call.work);
  std::string_view separator;
  for (const Value& part : elements_of(call.work, call.at(0))) {
    out.add(std::exchange(separator, call.subject.text()));
    out.add(as_string(part));
  }
  return out.keep();
}

Value method_format(const Call& call) {
  Writer out(call.work);
  Values unused = call.arguments.positional;
  for (std::string_view rest = call.subject.text(); !rest.empty();) {
    const bool is_brace = rest[0] == '{' || rest[0] == '}';
    if (rest.starts_with("{}") && !unused.empty()) {
      print_value(out, unused[0]);
      unused = unused.subspan(1);
    } else if (!is_brace || rest.starts_with("{{") || rest.starts_with("}}")) {
      out.add(rest.substr(0, 1));
    } else {
      refuse_lacking("format() with more than a plain {} for each argument");
    }
    rest.remove_prefix(is_brace ? 2 : 1);
  }
  return out.keep();
}

constexpr auto string_methods = std::to_array<Builtin>({
    {"strip", method_strip<Ends::both>, {"_"}},
    {"lstrip", method_strip<Ends::left>, {"_"}},
    {"rstrip", method_strip<Ends::right>, {"_"}},
    {"startswith", method_has_affix<Ends::left>, {"_"}, 1},
    {"endswith", method_has_affix<Ends::right>, {"_"}, 1},
    {"removeprefix", method_remove_affix<Ends::left>, {"_"}, 1},
    {"removesuffix", method_remove_affix<Ends::right>, {"_"}, 1},
    {"split", [](const Call& call) { return split_from(call, Ends::left); }, {"sep", "maxsplit"}},
    {"rsplit", [](const Call& call) { return split_from(call, Ends::right); }, {"sep", "maxsplit"}},
    {"splitlines", method_splitlines},
    {"replace", method_replace, {"_", "_", "_"}, 2},
    {"lower", method_change_case<Casing::lower>},
    {"upper", method_change_case<Casing::upper>},
    {"capitalize", method_change_case<Casing::capitalized>},
    {"find", method_find, {"_"}, 1},
    {"count", method_count_text, {"_"}, 1},
    {"join", method_join, {"_"}, 1},
    {"format", method_format, {"*"}},
});

Value method_get(const Call& call) {
  require_hashable(call.work, call.at(0));
  const Value* const entry = find_entry(call.work, call.subject, call.at(0));
  return entry != nullptr ? *entry : call.get(1);
}

constexpr auto dict_methods = std::to_array<Builtin>({
    {"get", method_get, {"_", "_"}, 1},
    {"items", [](const Call& call) { return items_value(Kind::view, pairs_of(call.work, call.subject)); }},
    {"keys", [](const Call& call) { return items_value(Kind::view, call.subject.span()); }},
    {"values", [](const Call& call) { return items_value(Kind::view, call.subject.dict_values()); }},
});

}  // namespace

const Builtin* find_method(Kind kind, std::string_view name) {
  if (kind == Kind::string) return find_builtin(string_methods, name);
  return kind == Kind::dict ? find_builtin(dict_methods, name) : nullptr;
}

bool is_python_member(Kind kind, std::string_view name) {
  if (find_method(kind, name) != nullptr) return true;
  switch (kind) {
    case Kind::dict: return is_among(name, {"copy", "fromkeys"});
    case Kind::list: return is_among(name, {"copy", "count", "index"});
    case Kind::tuple: return is_among(name, {"count", "index"});
    case Kind::string:
      return is_among(name,
                      {"casefold",   "center",    "encode",      "expandtabs", "format_map", "index",
                       "isalnum",    "isalpha",   "isascii",     "isdecimal",  "isdigit",    "isidentifier",
                       "islower",    "isnumeric", "isprintable", "isspace",    "istitle",    "isupper",
                       "ljust",      "maketrans", "partition",   "rfind",      "rindex",     "rjust",
                       "rpartition", "swapcase",  "title",       "translate",  "zfill"});
    default:
      return is_among(
          name, {"as_integer_ratio", "bit_count", "bit_length", "conjugate", "denominator", "from_bytes",
                 "from_number", "fromhex", "hex", "imag", "is_integer", "numerator", "real", "to_bytes"});
  }
}

bool is_mutating_method(Kind kind, std::string_view name) {
  if (kind == Kind::dict) return is_among(name, {"clear", "pop", "popitem", "setdefault", "update"});
  return kind == Kind::list &&
         is_among(name, {"append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort"});
}

}  // namespace zrun::jinja
