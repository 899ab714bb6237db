#include "data/chat/message.h"

#include "core/text.h"
#include "data/chat/tool_calls.h"
#include "data/columns.h"

namespace zrun {
namespace {

// Removes the first element with these tags from the text, and returns its trimmed contents.
std::optional<std::string> cut_element(std::string& text, std::string_view opening,
                                       std::string_view closing) {
  const size_t begin = text.find(opening);
  const size_t end = text.find(closing, begin);
  if (end == std::string::npos) return std::nullopt;
  std::string contents(trim(text.substr(begin + opening.size(), end - begin - opening.size())));
  text.erase(begin, end + closing.size() - begin);
  text.erase(0, text.find_first_not_of(" \t\r\n"));
  return contents;
}

void split_thinking(OrderedJson& fields, const std::string& key) {
  if (!fields.contains("content") || !fields["content"].is_string()) return;
  std::string answer = fields["content"];
  for (const auto& [opening, closing] : {std::pair<const char*, const char*>{"<think>", "</think>"},
                                         {"<reasoning>", "</reasoning>"},
                                         {"<|begin_of_thought|>", "<|end_of_thought|>"}}) {
    const std::optional<std::string> reasoning = cut_element(answer, opening, closing);
    if (!reasoning) continue;
    const std::optional<std::string> solution =
        cut_element(answer, "<|begin_of_solution|>", "<|end_of_solution|>");
    fields[key] = *reasoning;
    fields["content"] = solution.value_or(answer);
    return;
  }
}

}  // namespace

bool ChatMessage::has_reasoning() const {
  return std::ranges::any_of(reasoning_keys, [&](std::string_view key) {
    return fields.contains(key) && !is_empty_text(fields[key]);
  });
}

std::string MessageReader::role_for(const std::string& name) const {
  if (const auto mapped = options_.roles.find(name); mapped != options_.roles.end()) return mapped->second;
  std::string role = to_lower_ascii(trim(name));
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
  if (is_among(role, {"gpt", "model", "bot", "ai", "chatgpt", "chatbot"}) || is_call_name(role)) {
    return "assistant";
  }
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

std::optional<bool> MessageReader::take_flag(ChatMessage& message, const OrderedJson& given,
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
  // These keys can only exclude an answer from training, because datasets also put weights on untrained
  // turns.
  for (const char* key : {"weight", "loss_weight", "train", "training", "loss"}) {
    if (!message.is_answer || !message.fields.contains(key)) continue;
    const std::optional<bool> flag = read_flag(message.fields[key]);
    if (flag == false) return false;
    if (!flag && std::string_view(key).ends_with("weight")) {
      findings_.push_back({Finding::Kind::lost_weight, key});
    }
  }
  return std::nullopt;
}

void MessageReader::read_calls(ChatMessage& message, const std::string& origin) const {
  OrderedJson& fields = message.fields;
  for (const char* key : {"tool_calls", "function_call", "tool_call", "toolCalls"}) {
    if (!fields.contains(key)) continue;
    OrderedJson calls = std::move(fields[key]);
    fields.erase(key);
    append_calls(fields, std::move(calls), origin);
  }
  // A template without tool calls trains such a turn as the text that it is.
  if (!message.is_bare_call || !fields.contains("content") || !template_.conventions().renders_calls) return;
  if (fields["content"].is_string() && !message.has_calls()) {
    parse_call_text(fields, origin);
  } else if (fields["content"].is_structured()) {
    append_calls(fields, std::exchange(fields["content"], ""), origin);
  }
}

std::vector<ChatMessage> MessageReader::read(const OrderedJson& given, const std::string& origin) {
  if (!given.is_object()) {
    throw InputError("{} must be an object with a role and content, not {}", origin, describe(Json(given)));
  }
  ChatMessage message{.fields = with_standard_keys(given)};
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
  if (fields.contains("refusal") && (fields["content"].is_null() || is_empty_text(fields["content"]))) {
    fields.erase("content");
    rename_member(fields, "refusal", "content");
  }
  read_calls(message, origin);
  if (message.is_answer && !options_.split_thinking_key.empty()) {
    split_thinking(fields, options_.split_thinking_key);
  }
  return split_content(std::move(message), origin);
}

std::vector<ChatMessage> MessageReader::split_content(ChatMessage message, const std::string& origin) {
  OrderedJson& fields = message.fields;
  if (!fields.contains("content")) return {std::move(message)};
  std::vector<ChatMessage> messages;
  const bool is_result = is_result_name(to_lower_ascii(message.given_role)) || message.role() == "tool";
  if (is_made_of_parts(fields["content"], is_result || message.is_bare_call)) {
    for (const OrderedJson& result : split_parts(fields, findings_, origin)) {
      std::ranges::move(read(result, origin), std::back_inserter(messages));
    }
  }
  // Hermes' datasets wrap each result in the tag that the template would add again.
  if (message.role() == "tool" && fields["content"].is_string() && template_.mentions("<tool_response>")) {
    const std::vector<std::string> results = unwrap_results(fields["content"].get_ref<const std::string&>());
    if (!results.empty()) fields["content"] = "";
    for (const std::string& result : results) messages.emplace_back(message).fields["content"] = result;
  }
  if (messages.empty() || !is_empty_text(fields["content"]) || message.has_calls()) {
    messages.push_back(std::move(message));
  }
  return messages;
}

}  // namespace zrun
