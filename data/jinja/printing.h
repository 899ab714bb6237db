#pragma once

#include <optional>

#include "data/jinja/value.h"

namespace zrun::jinja {

// Python's str().
void print_value(Writer& out, const Value& value);
std::string_view to_text(Workspace& work, const Value& value);

// The options of Python's json.dumps.
struct JsonStyle {
  bool ascii_only = false;
  bool sorts_keys = false;
  std::optional<std::string_view> indent;
  std::string_view after_item = ", ";
  std::string_view after_key = ": ";
};

void print_json(Writer& out, const Value& value, const JsonStyle& style, int level = 0);

}  // namespace zrun::jinja
