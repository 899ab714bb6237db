#pragma once

#include <optional>

#include "core/json.h"

namespace zrun {

// Preserving key order takes quadratic time in an object's size, so the number of keys is limited.
OrderedJson parse_chat_json(std::string_view text, const std::string& origin);

// Parses a string value as JSON. Datasets often store values of varying shape that way.
void parse_if_text(OrderedJson& value, const std::string& origin);

// Columnar formats pad each object with null for the keys that it lacks, and a template would treat them as
// set.
void drop_null_members(OrderedJson& object);

// Does nothing if the object lacks `from`, or has `to` already.
void rename_member(OrderedJson& object, const char* from, const char* to);

// Whether it is "". Json::empty() is false for every string.
inline bool is_empty_text(const OrderedJson& value) {
  return value.is_string() && value.get_ref<const std::string&>().empty();
}

void append_text(OrderedJson& fields, const char* key, const std::string& text);

// Removes an element such as <think>...</think> from the start of trimmed text, and returns its contents.
std::optional<std::string> take_tagged(std::string_view& text, std::string_view tag);

}  // namespace zrun
