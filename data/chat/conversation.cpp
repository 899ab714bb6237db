#include "data/chat/conversation.h"

#include "core/text.h"

namespace zrun {
namespace {

// Parquet gives every message the keys of all, as nulls, and a template would take those for values.
void drop_null_members(OrderedJson& value) {
  if (!value.is_structured()) return;
  for (auto member = value.begin(); member != value.end();) {
    drop_null_members(*member);
    member = value.is_object() && member->is_null() ? value.erase(member) : std::next(member);
  }
}

// Keeping the order of keys takes time that grows with the square of their number.
OrderedJson parse_chat_json(std::string_view text, const std::string& origin) {
  constexpr int64_t most_keys = 1024;
  return parse_ordered_json(text, origin, most_keys);
}

// Datasets often keep what varies in shape as a string of JSON.
void parse_if_text(OrderedJson& value, const std::string& origin) {
  if (value.is_string()) value = parse_chat_json(value.get_ref<const std::string&>(), origin);
}

void parse_function_members(OrderedJson& entries, const char* key, const std::string& origin) {
  for (OrderedJson& entry : entries) {
    if (!entry.contains("function") || !entry["function"].contains(key)) continue;
    parse_if_text(entry["function"][key], fmt::format("{}: a function's '{}'", origin, key));
  }
}

std::string joined_parts(const OrderedJson& parts, const std::string& origin) {
  std::string text;
  for (const OrderedJson& part : parts) {
    if (part.contains("train") || part.contains("weight")) {
      throw InputError("{}: flags on parts of a message are not supported; flag whole messages", origin);
    }
    const auto keys = {"text", "content", "value"};
    const auto* key = std::ranges::find_if(keys, [&](const char* name) { return part.contains(name); });
    const OrderedJson& piece = key == keys.end() ? part : part[*key];
    if (!piece.is_string()) {
      throw InputError("{}: a part of its content is no text; zrun trains on text only", origin);
    }
    text += piece.get_ref<const std::string&>();
  }
  return text;
}

OrderedJson read_message(const OrderedJson& given, const ChatOptions& options, const std::string& origin) {
  if (!given.is_object()) throw InputError("{} must be an object with a role and content", origin);
  OrderedJson message = OrderedJson::object();
  for (const auto& [name, value] : given.items()) {
    bool is_mapped = false;
    for (const auto& [wanted, held] : options.message_keys) {
      if (held == name) message[wanted] = value;
      is_mapped |= held == name;
    }
    if (!is_mapped && !message.contains(name)) message[name] = value;
  }
  if (message.contains("content") && message["content"].is_array()) {
    message["content"] = joined_parts(message["content"], origin);
  }
  const bool has_calls = message.contains("tool_calls") && !message["tool_calls"].empty();
  for (const std::string key : {"role", "content"}) {
    if (message.contains(key) &&
        (message[key].is_string() || (key == "content" && message[key].is_object()))) {
      continue;
    }
    if (key == "content" && has_calls && !message.contains(key)) continue;
    throw InputError("{} has no text under {}; name the key that holds its {} in message_property_mappings",
                     origin, in_quotes(options.message_keys.at(key)), key);
  }
  message["role"] = std::string(options.role_for(message["role"].get_ref<const std::string&>()));
  if (has_calls) {
    parse_if_text(message["tool_calls"], origin + ": tool_calls");
    parse_function_members(message["tool_calls"], "arguments", origin);
  }
  return message;
}

bool is_trained(const OrderedJson& given, const std::string& role, const DatasetSource& source,
                const std::string& origin) {
  const ChatOptions& options = source.chat;
  if (!options.training_field.empty() && given.contains(options.training_field)) {
    const OrderedJson& flag = given[options.training_field];
    if (flag == true || flag == 1) return true;
    if (flag == false || flag == 0) return false;
    throw InputError("{}: {} must be true, false, 1 or 0, not {}", origin, in_quotes(options.training_field),
                     in_quotes(flag.dump()));
  }
  return source.train_on_inputs || std::ranges::any_of(options.roles_to_train, [&](const std::string& name) {
           return options.role_for(name) == role;
         });
}

}  // namespace

Conversation Conversation::read(std::string_view row_json, const DatasetSource& source,
                                const std::string& origin) {
  const ChatOptions& options = source.chat;
  OrderedJson row = parse_chat_json(row_json, origin);
  if (!row.contains(options.messages_field)) {
    throw InputError("{}: {} is missing; set the dataset's field_messages to the key that holds the messages",
                     origin, in_quotes(options.messages_field));
  }
  parse_if_text(row[options.messages_field], fmt::format("{}: {}", origin, options.messages_field));
  if (row[options.messages_field].is_null()) return {};
  drop_null_members(row);
  const OrderedJson& given = row[options.messages_field];
  if (!given.is_array()) {
    throw InputError("{}: {} must be a list of messages", origin, in_quotes(options.messages_field));
  }

  Conversation conversation;
  const auto add = [&](const OrderedJson& raw, OrderedJson message, const std::string& place) {
    const std::string role = message["role"];
    conversation.trained.push_back(is_trained(raw, role, source, place));
    conversation.messages.push_back(std::move(message));
    conversation.flagged += raw.contains(options.training_field) ? 1 : 0;
  };
  for (size_t index = 0; index < given.size(); ++index) {
    const std::string place = fmt::format("{}: message {}", origin, index + 1);
    OrderedJson message = read_message(given[index], options, place);
    const bool opens = index == 0;
    const bool is_system = message["role"] == "system";
    if (opens && is_system && options.drops_system_message) continue;
    if (opens && !is_system && !options.drops_system_message && row.contains("system") &&
        row["system"].is_string()) {
      add({}, {{"role", "system"}, {"content", row["system"]}}, place);
    }
    add(given[index], std::move(message), place);
  }

  if (!row.contains(options.tools_field) || row[options.tools_field] == OrderedJson("")) return conversation;
  OrderedJson& tools = row[options.tools_field];
  parse_if_text(tools, fmt::format("{}: {}", origin, options.tools_field));
  if (tools.empty()) return conversation;
  if (!tools.is_array()) {
    throw InputError("{}: {} must be a list of tools", origin, in_quotes(options.tools_field));
  }
  parse_function_members(tools, "parameters", origin);
  conversation.tools = std::move(tools);
  return conversation;
}

}  // namespace zrun
