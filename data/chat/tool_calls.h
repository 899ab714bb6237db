#pragma once

#include "data/chat/chat_json.h"

// Tool calls and their results, in the forms that datasets give them.
namespace zrun {

// These take a role or the type of a content part, in lower case.
bool is_call_name(std::string_view name);
bool is_result_name(std::string_view name);

// The object that has a tool's or a call's name: itself, or its `function`.
template <class Object>
Object& function_of(Object& call_or_tool) {
  const auto function = call_or_tool.find("function");
  return function != call_or_tool.end() && function->is_object() ? *function : call_or_tool;
}

// Adds a call, a list of calls or their JSON to a message's tool_calls. Each keeps its nesting.
void append_calls(OrderedJson& fields, OrderedJson calls, const std::string& origin);

// Turns a message's content into its calls. That text may start with reasoning, and wrap each call in a tag.
void parse_call_text(OrderedJson& fields, const std::string& origin);

// What is inside each <tool_response> tag, if the text consists of such tags.
std::vector<std::string> unwrap_results(std::string_view text);

}  // namespace zrun
