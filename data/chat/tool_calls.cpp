#include "data/chat/tool_calls.h"

#include "core/text.h"

namespace zrun {
namespace {

// A call without arguments has none, unless it seems to keep them under a key that nothing reads.
void find_arguments(OrderedJson& call, const std::string& origin) {
  const bool is_nested = &function_of(call) != &call;
  for (const char* key : {"arguments", "parameters", "params", "input", "args"}) {
    rename_member(function_of(call), key, "arguments");
    if (!is_nested || !call.contains(key) || call["function"].contains("arguments")) continue;
    OrderedJson arguments = std::move(call[key]);
    call.erase(key);
    call["function"]["arguments"] = std::move(arguments);
  }
  if (function_of(call).contains("arguments")) return;
  for (const OrderedJson* level : {&call, &function_of(call)}) {
    for (const auto& [key, value] : level->items()) {
      if (is_among(key, {"name", "function", "type", "id", "call_id", "index"})) continue;
      throw InputError("{}: a tool call has {} but no 'arguments'; rename that key", origin, in_quotes(key));
    }
  }
}

}  // namespace

bool is_call_name(std::string_view name) {
  return is_among(name, {"function_call", "function-call", "tool_call", "tool_calls", "tool_use"});
}

bool is_result_name(std::string_view name) {
  return is_among(name, {"tool", "observation", "function", "function_response", "function-response",
                         "tool_response", "tool_result", "tool_results", "ipython", "environment"});
}

void append_calls(OrderedJson& fields, OrderedJson calls, const std::string& origin) {
  if (calls.is_string() && trim(calls.get_ref<const std::string&>()).empty()) return;
  parse_if_text(calls, origin + ": a tool call");
  if (calls.empty()) return;
  if (!calls.is_array()) calls = OrderedJson::array({std::move(calls)});
  for (OrderedJson& call : calls) {
    parse_if_text(call, origin + ": a tool call");
    drop_null_members(call);
    OrderedJson& function = function_of(call);
    drop_null_members(function);
    if (!function.is_object() || !function.value("name", OrderedJson()).is_string()) {
      throw InputError("{}: a tool call must be an object with a 'name' and 'arguments', not {}", origin,
                       describe(Json(call)));
    }
    find_arguments(call, origin);
    fields["tool_calls"].push_back(std::move(call));
  }
}

void parse_call_text(OrderedJson& fields, const std::string& origin) {
  const std::string whole = std::exchange(fields["content"], "");
  std::string_view text = trim(whole);
  if (const auto reasoning = take_tagged(text, "think")) append_text(fields, "reasoning_content", *reasoning);
  while (const auto call = take_tagged(text, "tool_call")) append_calls(fields, *call, origin);
  append_calls(fields, text, origin);
}

std::vector<std::string> unwrap_results(std::string_view text) {
  std::vector<std::string> results;
  text = trim(text);
  while (auto result = take_tagged(text, "tool_response")) results.push_back(std::move(*result));
  if (!text.empty()) results.clear();
  return results;
}

}  // namespace zrun
