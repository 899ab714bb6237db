#include "data/chat/message.h"

#include "core/text.h"
#include "data/chat/tool_calls.h"

namespace zrun {
namespace {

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
  return part;  // NOLINT(bugprone-return-const-ref-from-parameter): no caller passes a temporary.
}

// The keys of a text part that hold something else than its text, or bookkeeping.
std::vector<std::string> extra_keys_of(const OrderedJson& part) {
  std::vector<std::string> keys;
  if (!part.is_object()) return keys;
  for (const auto& [key, value] : part.items()) {
    const bool is_bookkeeping = is_among(key, {"type", "id", "index", "thought", "signature", "closed",
                                               "cache_control", "annotations", "citations", "logprobs"});
    if (!is_bookkeeping && !value.empty() && !is_empty_text(value) && &value != &payload_of(part)) {
      keys.push_back(key);
    }
  }
  return keys;
}

// Mistral nests text parts inside a part of reasoning.
std::optional<std::string> text_of_part(const OrderedJson& part) {
  const OrderedJson& payload = payload_of(part);
  if (payload.is_string()) return payload;
  if (!payload.is_array()) return std::nullopt;
  std::string text;
  for (const OrderedJson& inner : payload) {
    if (!payload_of(inner).is_string() || !is_text_type(type_of_part(inner))) return std::nullopt;
    text += payload_of(inner).get_ref<const std::string&>();
  }
  return text;
}

OrderedJson result_message(const OrderedJson& part) {
  const OrderedJson& payload = payload_of(part);
  OrderedJson result{{"role", "tool"}, {"content", &payload == &part ? OrderedJson("") : payload}};
  for (const char* key : {"tool_use_id", "tool_call_id"}) {
    if (part.contains(key)) result["tool_call_id"] = part[key];
  }
  return result;
}

void refuse_flags(const OrderedJson& part, const std::string& origin) {
  for (const char* key : {"train", "weight"}) {
    if (!part.contains(key)) continue;
    throw InputError("{}: {} on a part of a message is not supported; set it on the whole message", origin,
                     in_quotes(key));
  }
}

// A part without a type may still say what it is, as {"image": "cat.png"} does.
void read_text_part(const OrderedJson& part, OrderedJson& fields, Findings& findings) {
  // Gemini marks its reasoning with a flag.
  const bool is_reasoning =
      !is_text_type(type_of_part(part)) || (part.contains("thought") && part["thought"] == true);
  if (const std::optional<std::string> text = text_of_part(part)) {
    append_text(fields, is_reasoning ? "reasoning_content" : "content", *text);
  } else if (&payload_of(part) != &part || !part.is_object()) {
    findings.push_back({Finding::Kind::lost_media, payload_of(part).type_name()});
  }
  for (std::string& key : extra_keys_of(part)) {
    findings.push_back({Finding::Kind::lost_media, std::move(key)});
  }
}

}  // namespace

bool is_made_of_parts(const OrderedJson& content, bool may_be_data) {
  const auto is_typed_part = [](const OrderedJson& part) {
    const std::string type = type_of_part(part);
    const bool is_text =
        !type.empty() && is_text_type(type) && payload_of(part).is_string() && extra_keys_of(part).empty();
    return is_text || type.starts_with("image") || type == "tool_result";
  };
  if (!content.is_array()) return is_typed_part(content);
  return !may_be_data || (!content.empty() && std::ranges::all_of(content, is_typed_part));
}

std::vector<OrderedJson> split_parts(OrderedJson& fields, Findings& findings, const std::string& origin) {
  OrderedJson parts = std::exchange(fields["content"], "");
  if (!parts.is_array()) parts = OrderedJson::array({std::move(parts)});
  std::vector<OrderedJson> results;
  for (OrderedJson& part : parts) {
    drop_null_members(part);
    refuse_flags(part, origin);
    const std::string type = type_of_part(part);
    if (is_text_type(type) || is_among(type, {"reasoning", "thinking"})) {
      read_text_part(part, fields, findings);
    } else if (is_call_name(type) || type == "function") {
      part["type"] = "function";
      append_calls(fields, type != "function" && part.contains(type) ? part[type] : payload_of(part), origin);
    } else if (type == "tool_result") {
      results.push_back(result_message(part));
      if (part.value("is_error", OrderedJson()) == true) {
        findings.push_back({Finding::Kind::ignored_key, "is_error"});
      }
    } else {
      findings.push_back({Finding::Kind::lost_media, type});
    }
  }
  return results;
}

}  // namespace zrun
