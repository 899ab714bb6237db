#include "data/chat/chat_json.h"

#include "core/text.h"

namespace zrun {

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

void rename_member(OrderedJson& object, const char* from, const char* to) {
  if (!object.contains(from) || object.contains(to)) return;
  OrderedJson value = std::move(object[from]);
  object.erase(from);
  object[to] = std::move(value);
}

void append_text(OrderedJson& fields, const char* key, const std::string& text) {
  if (!fields[key].is_string()) fields[key] = "";
  fields[key].get_ref<std::string&>() += text;
}

std::optional<std::string> take_tagged(std::string_view& text, std::string_view tag) {
  const std::string opening = fmt::format("<{}>", tag);
  const std::string closing = fmt::format("</{}>", tag);
  const size_t end = text.starts_with(opening) ? text.find(closing) : std::string_view::npos;
  if (end == std::string_view::npos) return std::nullopt;
  const std::string_view inside = text.substr(opening.size(), end - opening.size());
  text = trim(text.substr(end + closing.size()));
  return std::string(trim(inside));
}

}  // namespace zrun
