#include "data/chat/message.h"

#include "core/text.h"
#include "data/columns.h"

namespace zrun {
namespace {

bool is_call_name(std::string_view name) {
  return is_among(name, {"function_call", "function-call", "tool_call", "tool_calls", "tool_use"});
}

bool is_result_name(std::string_view name) {
  return is_among(name, {"tool", "observation", "function", "function_response", "function-response",
                         "tool_response", "tool_result", "tool_results", "ipython", "environment"});
}

std::string type_of_part(const OrderedJson& part) {
  const auto type = part.find("type");
  return type != part.end() && type->is_string() ? to_lower_ascii(type->get_ref<const std::string&>()) : "";
}

bool is_text_type(std::string_view type) {
  return is_among(type, {"", "text", "input_text", "output_text", "refusal"});
}

const OrderedJson& payload_of(const OrderedJson& part) {
  for (const char* key : {"text", "content", "value", "thinking", "reasoning", "refusal"}) {
    if (part.contains(key) && !part[key].is_null()) return part[key];
  }
  return part;
}

// A tool may return any list or object, and that is not split into parts.
bool is_made_of_parts(const OrderedJson& content, bool is_result) {
  const auto is_typed_part = [](const OrderedJson& part) {
    const std::string type = type_of_part(part);
    return (!type.empty() && is_text_type(type) && payload_of(part).is_string()) ||
           type.starts_with("image") || type == "tool_result";
  };
  if (!content.is_array()) return is_typed_part(content);
  return !is_result || (!content.empty() && std::ranges::all_of(content, is_typed_part));
}

// A part without a type may still say what it is, as {"image": "cat.png"} does.
std::string name_of_media(const OrderedJson& part) {
  if (std::string type = type_of_part(part); !type.empty()) return type;
  for (const auto& [key, value] : part.items()) {
    if (part.is_object() && !value.is_null()) return key;
  }
  return part.type_name();
}

void append_text(OrderedJson& fields, const char* key, const std::string& text) {
  if (!fields[key].is_string()) fields[key] = "";
  fields[key].get_ref<std::string&>() += text;
}

// Gives each call a name and `arguments`, in the nesting that it has.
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
    for (const char* key : {"parameters", "input", "args"}) {
      if (function.contains("arguments") || !function.contains(key)) continue;
      OrderedJson arguments = std::move(function[key]);
      function.erase(key);
      function["arguments"] = std::move(arguments);
    }
    fields["tool_calls"].push_back(std::move(call));
  }
}

// A call's text may start with its reasoning, and be wrapped in a tag.
void parse_call_text(Message& message, const std::string& origin) {
  const std::string whole = message.fields["content"];
  std::string_view text = trim(whole);
  const auto take_tagged = [&](std::string_view opening,
                               std::string_view closing) -> std::optional<std::string> {
    const size_t end = text.starts_with(opening) ? text.find(closing) : std::string_view::npos;
    if (end == std::string_view::npos) return std::nullopt;
    const std::string_view inside = text.substr(opening.size(), end - opening.size());
    text = trim(text.substr(end + closing.size()));
    return std::string(trim(inside));
  };
  message.fields["content"] = "";
  if (const auto reasoning = take_tagged("<think>", "</think>"))
    append_text(message.fields, "reasoning_content", *reasoning);
  while (const auto call = take_tagged("<tool_call>", "</tool_call>"))
    append_calls(message.fields, *call, origin);
  append_calls(message.fields, text, origin);
}

}  // namespace

OrderedJson parse_chat_json(std::string_view text, const std::string& origin) {
  constexpr int64_t most_keys = 1024;
  return parse_ordered_json(text, origin, most_keys);
}

void parse_if_text(OrderedJson& value, const std::string& origin) {
  if (value.is_string()) value = parse_chat_json(value.get_ref<const std::string&>(), origin);
}

void drop_null_members(OrderedJson& object) {
  if (!object.is_object()) return;
  for (auto member = object.begin(); member != object.end();) {
    member = member->is_null() ? object.erase(member) : std::next(member);
  }
}

OrderedJson& function_of(OrderedJson& call_or_tool) {
  return call_or_tool.contains("function") && call_or_tool["function"].is_object() ? call_or_tool["function"]
                                                                                   : call_or_tool;
}

bool Message::has_reasoning() const {
  return std::ranges::any_of(reasoning_keys,
                             [&](std::string_view key) { return fields.contains(key) && fields[key] != ""; });
}

std::string MessageReader::role_for(const std::string& name) const {
  if (const auto mapped = options_.roles.find(name); mapped != options_.roles.end()) return mapped->second;
  const std::string role = to_lower_ascii(trim(name));
  for (const auto& [given, mapped] : options_.roles) {
    if (to_lower_ascii(given) == role) return mapped;
  }
  if (is_among(role, {"system", "user", "assistant", "tool"})) return role;
  const Conventions& conventions = template_.conventions();
  const bool is_tool_role = is_call_name(role) || is_result_name(role);
  // Templates that render tool_calls use most of these words for other things than roles.
  const bool may_be_own = !conventions.knows_assistant || (is_tool_role && !conventions.renders_calls) ||
                          is_among(role, {"developer", "observation", "ipython", "environment"});
  if (may_be_own && template_.quotes(role)) return role;
  if (is_among(role, {"human", "prompter"})) return "user";
  if (is_among(role, {"gpt", "model", "bot", "ai", "chatgpt", "chatbot"}) || is_call_name(role))
    return "assistant";
  if (role == "developer") return "system";
  return is_result_name(role) ? "tool" : name;
}

OrderedJson MessageReader::with_standard_keys(const OrderedJson& given) const {
  std::map<std::string, std::string> keys = options_.message_keys;
  for (const auto& [wanted, usual] : {std::pair{"role", "from"}, {"content", "value"}, {"content", "text"}}) {
    const bool is_missing = !given.contains(wanted) || given[wanted].is_null();
    if (is_missing && given.contains(usual) && !given[usual].is_null()) keys.emplace(wanted, usual);
  }
  OrderedJson fields = OrderedJson::object();
  for (const auto& [name, value] : given.items()) {
    bool is_mapped = false;
    for (const auto& [wanted, held] : keys) {
      if (held == name && (!value.is_null() || wanted == "content")) fields[wanted] = value;
      is_mapped |= held == name;
    }
    if (!is_mapped && !fields.contains(name) && (!value.is_null() || name == "content")) fields[name] = value;
  }
  return fields;
}

std::optional<bool> MessageReader::take_flag(Message& message, const OrderedJson& given,
                                             const std::string& origin) {
  const auto read_flag = [](const OrderedJson& flag) -> std::optional<bool> {
    if (flag == true || flag == 1) return true;
    if (flag == false || flag == 0) return false;
    return std::nullopt;
  };
  if (const std::string& key = options_.training_field; !key.empty()) {
    if (!given.contains(key) || given[key].is_null()) return std::nullopt;
    findings_.push_back({Finding::Kind::has_flag});
    if (const std::optional<bool> flag = read_flag(given[key])) return flag;
    throw InputError("{}: {} must be true, false, 1 or 0, not {}", origin, in_quotes(key),
                     in_quotes(given[key].dump()));
  }
  // These only ever leave an answer out: datasets also give weights to the turns that no tool trains.
  for (const char* key : {"weight", "loss_weight", "train", "training", "loss"}) {
    if (!message.is_answer || !message.fields.contains(key)) continue;
    const std::optional<bool> flag = read_flag(message.fields[key]);
    if (flag == false) return false;
    if (!flag && std::string_view(key).ends_with("weight"))
      findings_.push_back({Finding::Kind::lost_weight, key});
  }
  return std::nullopt;
}

void MessageReader::split_parts(Message& message, std::vector<Message>& results, const std::string& origin) {
  OrderedJson& fields = message.fields;
  OrderedJson parts = std::exchange(fields["content"], "");
  if (!parts.is_array()) parts = OrderedJson::array({std::move(parts)});
  for (OrderedJson& part : parts) {
    drop_null_members(part);
    for (const char* key : {"train", "weight"}) {
      if (!part.contains(key)) continue;
      throw InputError("{}: {} on a part of a message is not supported; set it on the whole message", origin,
                       in_quotes(key));
    }
    const std::string type = type_of_part(part);
    const OrderedJson& payload = payload_of(part);
    if (is_text_type(type) && payload.is_string()) {
      append_text(fields, "content", payload);
    } else if (is_among(type, {"reasoning", "thinking"}) && payload.is_string()) {
      append_text(fields, "reasoning_content", payload);
    } else if (is_call_name(type) || type == "function") {
      if (&payload == &part) part["type"] = "function";
      append_calls(fields, part.contains(type) ? part[type] : payload, origin);
    } else if (type == "tool_result") {
      OrderedJson result{{"role", "tool"}, {"content", &payload == &part ? OrderedJson("") : payload}};
      for (const char* key : {"tool_use_id", "tool_call_id"}) {
        if (part.contains(key)) result["tool_call_id"] = part[key];
      }
      std::ranges::move(read(result, origin), std::back_inserter(results));
    } else if (!is_text_type(type) || part.size() > (type.empty() ? 0 : 1)) {
      findings_.push_back({Finding::Kind::lost_media, name_of_media(part)});
    }
  }
}

void MessageReader::read_calls(Message& message, const std::string& origin) const {
  OrderedJson& fields = message.fields;
  for (const char* key : {"tool_calls", "function_call"}) {
    if (!fields.contains(key)) continue;
    OrderedJson calls = std::move(fields[key]);
    fields.erase(key);
    append_calls(fields, std::move(calls), origin);
  }
  // A template without tool calls trains such a turn as the text that it is.
  if (!message.is_bare_call || !fields.contains("content") || !template_.conventions().renders_calls) return;
  if (fields["content"].is_string() && !message.has_calls()) {
    parse_call_text(message, origin);
  } else if (fields["content"].is_structured()) {
    append_calls(fields, std::exchange(fields["content"], ""), origin);
  }
}

// A message without content is empty, unless it seems to keep its text under a key that nothing reads.
void MessageReader::require_content(const Message& message, const std::string& origin) const {
  if (message.fields.contains("content") || message.has_calls() || message.has_reasoning()) return;
  for (const auto& [key, value] : message.fields.items()) {
    if (key == "role" || is_among(key, {"name", "tool_call_id"}) || value.is_number() || value.is_boolean())
      continue;
    if (template_.quotes(key) || template_.mentions("message." + key)) continue;
    throw InputError(
        "{} has no 'content'; if {} holds its text, set 'message_property_mappings: {{content: {}}}' for the "
        "dataset",
        origin, in_quotes(key), in_quotes(key));
  }
}

std::vector<Message> MessageReader::read(const OrderedJson& given, const std::string& origin) {
  if (!given.is_object()) {
    throw InputError("{} must be an object with a role and content, not {}", origin, describe(Json(given)));
  }
  Message message{.fields = with_standard_keys(given)};
  OrderedJson& fields = message.fields;
  if (!fields.value("role", OrderedJson()).is_string()) {
    throw InputError(
        "{} has no 'role'; name the key that holds it, as in 'message_property_mappings: {{role: speaker}}'",
        origin);
  }
  message.given_role = fields["role"];
  fields["role"] = role_for(message.given_role);
  const bool is_call = is_call_name(to_lower_ascii(trim(message.given_role)));
  message.is_answer = message.role() == "assistant" || (is_call && is_call_name(message.role()));
  message.is_bare_call =
      is_call && message.role() == "assistant" && !options_.roles.contains(message.given_role);
  message.flag = take_flag(message, given, origin);
  if (fields.contains("refusal") && fields.value("content", OrderedJson()).is_null()) {
    const OrderedJson refusal = fields["refusal"];
    fields.erase("refusal");
    fields["content"] = refusal;
  }
  read_calls(message, origin);
  require_content(message, origin);

  std::vector<Message> messages;
  const bool is_data =
      message.is_bare_call || is_result_name(to_lower_ascii(message.given_role)) || message.role() == "tool";
  if (fields.contains("content") && is_made_of_parts(fields["content"], is_data))
    split_parts(message, messages, origin);
  if (messages.empty() || fields["content"] != "" || message.has_calls())
    messages.push_back(std::move(message));
  return messages;
}

}  // namespace zrun
