#pragma once

#include <optional>

#include "core/json.h"

namespace zrun {

// Keeping the order of keys takes time that grows with the square of their number, so that is limited.
OrderedJson parse_chat_json(std::string_view text, const std::string& origin);

// Datasets often keep what varies in shape as a string of JSON.
void parse_if_text(OrderedJson& value, const std::string& origin);

// Tables give each object the keys of all, as nulls, and a template would take those for values.
void drop_null_members(OrderedJson& object);

// Does nothing if the object lacks `from`, or has `to` already.
void rename_member(OrderedJson& object, const char* from, const char* to);

// Whether it is "". Json::empty() is false for every string.
inline bool is_empty_text(const OrderedJson& value) {
  return value.is_string() && value.get_ref<const std::string&>().empty();
}

void append_text(OrderedJson& fields, const char* key, const std::string& text);

// Takes an element such as <think>...</think> off the start of trimmed text, and returns what is inside.
std::optional<std::string> take_tagged(std::string_view& text, std::string_view tag);

}  // namespace zrun
