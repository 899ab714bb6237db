#include "core/json.h"

#include "core/text.h"
#include "core/text_file.h"

namespace zrun {
namespace {

// The parser takes any depth, but copying and printing a value recurse.
void require_modest_structure(std::string_view text, std::string_view origin, int64_t most_keys) {
  std::vector<int64_t> keys;  // The key count of each open object or array.
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '"') {
      i = closing_quote(text, i);
    } else if (letter == '[' || letter == '{') {
      keys.push_back(0);
      if (std::ssize(keys) <= max_json_depth) continue;
      throw InputError("{}: JSON is nested deeper than the limit of {} levels", origin, max_json_depth);
    } else if (!keys.empty() && (letter == ']' || letter == '}')) {
      keys.pop_back();
    } else if (!keys.empty() && letter == ':' && ++keys.back() > most_keys) {
      throw InputError("{}: a JSON object has more keys than the limit of {}", origin, most_keys);
    }
  }
}

// Returns the parser's message without its error code and its copy of the input, which may be huge.
std::string_view reason_of(const Json::exception& error) {
  constexpr size_t longest_bytes = 200;
  std::string_view reason = error.what();
  reason.remove_prefix(std::min(reason.find("] ") + 2, reason.size()));
  if (const size_t dash = reason.find(" - "); dash != std::string_view::npos) reason.remove_prefix(dash + 3);
  return reason.substr(0, std::min(reason.find("; last read"), longest_bytes));
}

template <class Value>
Value parse_as(std::string_view text, std::string_view origin, int64_t most_keys) {
  require_modest_structure(text, origin, most_keys);
  try {
    return Value::parse(text);
  } catch (const Json::parse_error& error) {
    if (error.byte > text.size()) {
      throw InputError("{}: the JSON {}", origin,
                       trim(text).empty() ? "is empty" : "ends before it is complete; it may be truncated");
    }
    const std::string_view before = text.substr(0, error.byte - 1);
    const std::string place = text.find('\n') == std::string_view::npos
                                  ? fmt::format("column {}", error.byte)
                                  : fmt::format("line {}", std::ranges::count(before, '\n') + 1);
    throw InputError("{}: invalid JSON at {}: {}", origin, place, reason_of(error));
  } catch (const Json::exception& error) {
    throw InputError("{}: invalid JSON: {}", origin, reason_of(error));
  }
}

// Iterating over a scalar yields the scalar and over null nothing, but over an object its values.
template <class Item, class IsItem>
std::vector<Item> list_of(const JsonFields& fields, std::string_view key, std::string_view wanted,
                          const IsItem& is_item) {
  std::vector<Item> items;
  if (fields.optional(key).is_object()) fields.reject(key, wanted);
  for (const Json& entry : fields.optional(key)) {
    if (!is_item(entry)) fields.reject(key, wanted);
    items.push_back(entry.get<Item>());
  }
  return items;
}

}  // namespace

Json parse_json(std::string_view text, std::string_view origin) { return parse_as<Json>(text, origin, gibi); }

OrderedJson parse_ordered_json(std::string_view text, std::string_view origin, int64_t most_keys) {
  return parse_as<OrderedJson>(text, origin, most_keys);
}

Json read_json_object(const Path& path, int64_t limit_bytes) {
  Json value = parse_json(read_text_file(path, limit_bytes), path.string());
  require_json_object(value, path.string());
  return value;
}

void require_json_object(const Json& value, std::string_view origin) {
  if (!value.is_object()) throw InputError("{}: expected a JSON object, not {}", origin, describe(value));
}

size_t closing_quote(std::string_view text, size_t opening) {
  size_t at = opening + 1;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return at;
}

std::string describe(const Json& value) {
  if (value.is_string()) return in_quotes(value.get_ref<const std::string&>());
  const std::string text = value.dump();
  return value.is_structured() ? in_quotes(text) : text;
}

JsonFields::JsonFields(const Json& object, std::string origin)
    : object_(&object), origin_(std::move(origin)) {
  require_json_object(object, origin_);
}

const Json& JsonFields::optional(std::string_view key) const {
  static const Json absent;
  const auto member = object_->find(key);
  return member == object_->end() ? absent : *member;
}

const Json& JsonFields::required(std::string_view key) const {
  if (!has(key)) throw InputError("{}: {} is missing or null", origin_, in_quotes(key));
  return optional(key);
}

JsonFields JsonFields::object(std::string_view key) const {
  return {required(key), fmt::format("{}: {}", origin_, key)};
}

const Json& JsonFields::array(std::string_view key) const {
  if (!required(key).is_array()) reject(key, "a list");
  return required(key);
}

std::string JsonFields::text(std::string_view key) const {
  if (!required(key).is_string()) reject(key, "a string");
  return required(key).get<std::string>();
}

std::string JsonFields::text_or(std::string_view key, std::string_view fallback) const {
  return has(key) ? text(key) : std::string(fallback);
}

bool JsonFields::flag_or(std::string_view key, bool fallback) const {
  if (!has(key)) return fallback;
  if (!required(key).is_boolean()) reject(key, "true or false");
  return required(key).get<bool>();
}

double JsonFields::positive(std::string_view key) const {
  if (!required(key).is_number() || required(key).get<double>() <= 0) reject(key, "a positive number");
  return required(key).get<double>();
}

double JsonFields::positive_or(std::string_view key, double fallback) const {
  return has(key) ? positive(key) : fallback;
}

int64_t JsonFields::integer(std::string_view key, int64_t least, int64_t most) const {
  const Json& value = required(key);
  // Compared as a double first, because a huge unsigned value would wrap into range.
  if (!value.is_number_integer() || value.get<double>() > static_cast<double>(most) ||
      value.get<int64_t>() < least) {
    reject(key, fmt::format("a whole number from {} to {}", least, most));
  }
  return value.get<int64_t>();
}

int64_t JsonFields::integer_or(std::string_view key, int64_t least, int64_t most, int64_t fallback) const {
  return has(key) ? integer(key, least, most) : fallback;
}

double JsonFields::probability_or(std::string_view key, double fallback) const {
  if (!has(key)) return fallback;
  const Json& value = required(key);
  if (!value.is_number() || value < 0 || value >= 1) reject(key, "a number from 0 to below 1");
  return value.get<double>();
}

std::vector<std::string> JsonFields::texts(std::string_view key) const {
  return list_of<std::string>(*this, key, "a list of names", std::mem_fn(&Json::is_string));
}

std::vector<int64_t> JsonFields::indices(std::string_view key, int64_t most) const {
  return list_of<int64_t>(
      *this, key, fmt::format("a list of whole numbers from 0 to {}", most), [&](const Json& entry) {
        return entry.is_number_unsigned() && std::cmp_less_equal(entry.get<uint64_t>(), most);
      });
}

void JsonFields::reject(std::string_view key, std::string_view wanted) const {
  throw InputError("{}: {} must be {}, not {}", origin_, in_quotes(key), wanted, describe(optional(key)));
}

void JsonFields::refuse_unsupported(std::string_view key, std::string_view supported) const {
  throw InputError("{}: {} {} is not supported; {}", origin_, key, describe(optional(key)), supported);
}

}  // namespace zrun
