#include "runtime/config/deepspeed_section.h"

#include "core/text.h"

namespace zrun {
namespace {

// JSON has no comments, so people write them as keys.
bool is_comment(std::string_view key) {
  return key.starts_with('_') || key.starts_with("//") || key.starts_with('#') || key.starts_with('$') ||
         key == "comment";
}

}  // namespace

ConfigValue as_config_value(std::string name, const Json& value) {
  if (value.is_structured()) {
    return {std::move(name), YAML::Node(value.is_array() ? YAML::NodeType::Sequence : YAML::NodeType::Map)};
  }
  return {std::move(name), YAML::Node(value.is_string() ? value.get<std::string>() : value.dump())};
}

bool is_auto(const Json& value) { return value.is_string() && as_config_value("", value).is("auto"); }

bool is_off(const Json& value) {
  if (value.is_object() && value.contains("enabled")) return is_off(value["enabled"]);
  if (value.is_null() || value.is_structured()) return value.empty();
  const ConfigValue scalar = as_config_value("", value);
  return scalar.is_off() || scalar.is("none") || scalar.is("auto");
}

const Json& Section::take(std::string_view key) {
  static const Json absent;
  known_.insert(key);
  const auto member = object_.find(key);
  return member == object_.end() ? absent : *member;
}

std::optional<ConfigValue> Section::explicit_value(std::string_view key) {
  const Json& value = take(key);
  if (value.is_null() || is_auto(value)) return std::nullopt;
  return as_config_value(name_of(key), value);
}

Section Section::section(std::string_view key) {
  static const Json nothing = Json::object();
  const Json& value = take(key);
  if (!value.is_object() && !value.is_null()) {
    findings_.add_fault(fmt::format("{} must be an object in braces, not {}", name_of(key), describe(value)));
  }
  return {value.is_object() ? value : nothing, name_of(key) + ".", findings_};
}

void Section::ignore(Names keys) {
  for (const std::string_view key : keys) {
    if (!is_off(take(key))) findings_.idle_keys.emplace_back(key);
  }
}

void Section::require_off(Names keys, std::string_view advice) {
  for (const std::string_view key : keys) {
    if (!is_off(take(key))) findings_.add_fault(fmt::format("{} is not supported; {}", name_of(key), advice));
  }
}

void Section::require_default(std::string_view key, const Json& value) {
  const Json& found = take(key);
  if (found.is_null() || is_auto(found) || found == value) return;
  findings_.add_fault(fmt::format("{} {} is not supported; remove it", name_of(key), describe(found)));
}

void Section::refuse_the_rest() {
  constexpr size_t most_faults = 100;  // More than are ever shown.
  const std::vector<std::string_view> known(known_.begin(), known_.end());
  for (const auto& [key, value] : object_.items()) {
    if (known_.contains(key) || is_comment(key) || findings_.faults.size() >= most_faults) continue;
    const std::optional<std::string_view> suggestion = nearest(key, known);
    findings_.add_fault(fmt::format("unknown key {}; {}", in_quotes(name_of(key)),
                                    suggestion ? fmt::format("did you mean '{}'?", *suggestion)
                                               : "docs/deepspeed-config.md lists the keys"));
  }
}

}  // namespace zrun
