#include "data/chat/message.h"

#include <deque>

#include "core/text.h"
#include "data/chat/tool_calls.h"
#include "data/columns.h"

namespace zrun {
namespace {

// With the spaces of Python's json.dumps, as models have seen it.
std::string json_text(const OrderedJson& value) {
  static const jinja::Template printer("{{ value | tojson }}", "JSON");
  return printer.render({{"value", value}});
}

// An object is preferred even where a string would do, because serving engines parse the arguments too.
void fit_arguments(OrderedJson& function, const Conventions& conventions, const std::string& origin) {
  OrderedJson& arguments = function["arguments"];
  if (arguments.is_null() || is_empty_text(arguments)) arguments = OrderedJson::object();
  if (!conventions.takes_object_arguments) {
    if (!arguments.is_string()) arguments = json_text(arguments);
    return;
  }
  try {
    OrderedJson parsed = arguments;
    // Some datasets encode the arguments twice.
    for (int pass = 0; pass < 2; ++pass) parse_if_text(parsed, origin + ": a function's 'arguments'");
    arguments = parsed.is_null() ? OrderedJson::object() : std::move(parsed);
  } catch (const InputError&) {
    if (!conventions.takes_string_arguments) throw;
  }
}

void fit_call(OrderedJson& call, const Conventions& conventions, const std::string& origin) {
  OrderedJson& function = function_of(call);
  fit_arguments(function, conventions, origin);
  const bool is_nested = &function != &call;
  if (is_nested ? conventions.takes_nested_calls : conventions.takes_flat_calls) return;
  OrderedJson fitted{{"name", function["name"]}, {"arguments", function["arguments"]}};
  if (!is_nested) fitted = {{"type", "function"}, {"function", fitted}};
  if (call.contains("id")) fitted["id"] = call["id"];
  call = std::move(fitted);
}

// Results follow their calls in order, so one that does not say which call it answers gets the next.
void link_results(std::vector<ChatMessage>& messages, const Conventions& conventions) {
  std::deque<OrderedJson*> unanswered;
  int64_t calls = 0;
  for (ChatMessage& message : messages) {
    if (message.has_calls()) {
      unanswered.clear();
      for (OrderedJson& call : message.fields["tool_calls"]) {
        // Mistral's templates ask for nine letters or digits.
        if (conventions.needs_call_ids && !call.contains("id")) {
          call["id"] = fmt::format("call{:05}", ++calls);
        }
        unanswered.push_back(&call);
      }
    } else if (message.role() == "tool" && !unanswered.empty()) {
      OrderedJson& call = *unanswered.front();
      unanswered.pop_front();
      if (message.fields.contains("tool_call_id")) continue;
      if (conventions.needs_call_ids) message.fields["tool_call_id"] = call["id"];
      if (message.given_role != "tool" && !message.fields.contains("name")) {
        message.fields["name"] = function_of(call)["name"];
      }
    }
  }
}

// Some datasets give the reasoning under its key, and in the content too.
void remove_inline_copy(OrderedJson& fields, std::string_view reasoning) {
  if (!fields.contains("content") || !fields["content"].is_string()) return;
  std::string_view content = trim(fields["content"].get_ref<const std::string&>());
  if (take_tagged(content, "think") == trim(reasoning)) fields["content"] = std::string(content);
}

void fit_reasoning(OrderedJson& fields, const Conventions& conventions) {
  const auto has_text = [&](std::string_view key) {
    return fields.contains(key) && fields[key].is_string() && !is_empty_text(fields[key]);
  };
  const auto* given = std::ranges::find_if(reasoning_keys, has_text);
  if (given == reasoning_keys.end()) return;
  const std::string reasoning = fields[*given];
  if (!conventions.reasoning_keys.empty() || conventions.takes_inline_reasoning) {
    remove_inline_copy(fields, reasoning);
  }
  if (std::ranges::any_of(conventions.reasoning_keys, has_text)) return;
  if (!conventions.reasoning_keys.empty()) {
    fields.erase(*given);
    fields[conventions.reasoning_keys.front()] = reasoning;
  } else if (conventions.takes_inline_reasoning) {
    fields.erase(*given);
    const std::string content = fields["content"].is_string() ? fields["content"] : "";
    fields["content"] = fmt::format("<think>\n{}\n</think>\n\n{}", trim(reasoning), content);
  }
}

void fit_content(ChatMessage& message, const Conventions& conventions) {
  OrderedJson& fields = message.fields;
  const bool is_absent = !fields.contains("content");
  OrderedJson& content = fields["content"];
  if (message.has_calls() && (content.is_null() || is_empty_text(content))) {
    NoContent form = content.is_null() ? NoContent::null : NoContent::empty;
    if (is_absent) form = NoContent::absent;
    if (!conventions.no_content.contains(form)) form = *conventions.no_content.begin();
    content = form == NoContent::empty ? OrderedJson("") : OrderedJson();
    if (form == NoContent::absent) fields.erase("content");
    if (form != NoContent::empty) return;
  }
  if (content.is_null()) content = "";
  const bool stays_data = content.is_object() && message.role() == "tool" && conventions.takes_object_results;
  if (!content.is_string() && !stays_data) content = json_text(content);
  if (content.is_string() && conventions.needs_content_parts) {
    content = OrderedJson::array({{{"type", "text"}, {"text", content}}});
  }
}

}  // namespace

void fit_messages(std::vector<ChatMessage>& messages, const Conventions& conventions,
                  const std::string& origin) {
  for (ChatMessage& message : messages) {
    if (message.has_calls()) {
      for (OrderedJson& call : message.fields["tool_calls"]) fit_call(call, conventions, origin);
    }
    fit_reasoning(message.fields, conventions);
    fit_content(message, conventions);
  }
  link_results(messages, conventions);
}

void fit_tools(OrderedJson& tools, const Conventions& conventions, const std::string& origin) {
  for (OrderedJson& tool : tools) {
    parse_if_text(tool, origin + ": a tool");
    drop_null_members(tool);
    OrderedJson& function = function_of(tool);
    drop_null_members(function);
    rename_member(function, "input_schema", "parameters");
    if (function.contains("parameters")) {
      OrderedJson& parameters = function["parameters"];
      parse_if_text(parameters, origin + ": a function's 'parameters'");
      // Null is no schema, though it may be a value inside one.
      drop_null_members(parameters);
      if (parameters.contains("properties")) drop_null_members(parameters["properties"]);
    }
    if (&function == &tool && conventions.needs_nested_tools) {
      tool = {{"type", "function"}, {"function", tool}};
    }
  }
}

}  // namespace zrun
