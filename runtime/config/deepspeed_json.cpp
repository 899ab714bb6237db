#include "runtime/config/deepspeed_json.h"

#include "core/text.h"
#include "core/text_file.h"

namespace zrun {
namespace {

constexpr int64_t max_file_bytes = 1 * mebi;

// The length of the comment at the start of `text`. It is 0 if there is no comment, or if it is never closed.
size_t comment_bytes(std::string_view text) {
  if (text.starts_with('#') || text.starts_with("//")) return std::min(text.find('\n'), text.size());
  const size_t end = text.starts_with("/*") ? text.find("*/", 2) : std::string_view::npos;
  return end == std::string_view::npos ? 0 : end + 2;
}

// They are replaced with spaces, so that the parser still reports the right lines and columns.
void blank_comments_and_trailing_commas(std::string& text) {
  char* last_token = nullptr;
  for (size_t at = 0; at < text.size(); ++at) {
    const std::string_view rest = std::string_view(text).substr(at);
    if (const size_t bytes = comment_bytes(rest); bytes > 0) {
      std::ranges::replace_if(
          std::span(text).subspan(at, bytes), [](char letter) { return letter != '\n'; }, ' ');
      continue;
    }
    if (rest.starts_with("/*")) return;  // The parser will name its line.
    if (rest[0] == ' ' || rest[0] == '\t' || rest[0] == '\n') continue;
    if ((rest[0] == '}' || rest[0] == ']') && last_token != nullptr && *last_token == ',') *last_token = ' ';
    last_token = &text[at];
    if (rest[0] == '"') at = closing_quote(text, at);
  }
}

std::vector<std::string> repeated_keys(const std::string& valid_json) {
  std::vector<std::set<std::string>> open_objects;
  std::vector<std::string> repeated;
  std::ignore = Json::parse(valid_json, [&](int /*depth*/, Json::parse_event_t event, Json& parsed) {
    if (event == Json::parse_event_t::object_start) open_objects.emplace_back();
    if (event == Json::parse_event_t::object_end) open_objects.pop_back();
    if (event == Json::parse_event_t::key && !open_objects.back().insert(parsed.get<std::string>()).second) {
      repeated.push_back(parsed.get<std::string>());
    }
    return true;
  });
  return repeated;
}

// JSON has no comments, so people write them as keys.
bool is_comment(std::string_view key) {
  return key.starts_with('_') || key.starts_with("//") || key.starts_with('#') || key.starts_with('$') ||
         key == "comment";
}

}  // namespace

Json read_relaxed_json(const Path& path, Findings& findings) {
  std::string text = read_text_file(path, max_file_bytes);
  blank_comments_and_trailing_commas(text);
  Json root = parse_json(text, path.string());
  require_json_object(root, path.string());
  for (const std::string& key : repeated_keys(text)) {
    findings.add_error(fmt::format("{} is set twice; keep one", in_quotes(key)));
  }
  return root;
}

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

void Section::read(std::string_view key, const std::function<void(const ConfigValue&)>& use) {
  if (const auto value = explicit_value(key)) findings_.collect_errors([&] { use(*value); });
}

Section Section::section(std::string_view key) {
  static const Json nothing = Json::object();
  const Json& value = take(key);
  if (!value.is_object() && !value.is_null()) {
    findings_.add_error(fmt::format("{} must be an object in braces, not {}", name_of(key), describe(value)));
  }
  return {value.is_object() ? value : nothing, name_of(key) + ".", findings_};
}

void Section::ignore(ValueType type, std::string_view names) {
  for (const std::string_view key : split_names(names)) {
    if (is_off(take(key))) continue;
    findings_.ignored_keys.emplace_back(key);
    findings_.collect_errors([&] { as_config_value(name_of(key), take(key)).require_type(type); });
  }
}

void Section::require_off(std::string_view names, std::string_view advice) {
  for (const std::string_view key : split_names(names)) {
    if (!is_off(take(key))) findings_.add_error(UnsupportedKey(name_of(key), advice).what());
  }
}

void Section::require_default(std::string_view key, const Json& value) {
  const Json& found = take(key);
  if (found.is_null() || is_auto(found) || found == value) return;
  findings_.add_error(fmt::format("{} {} is not supported; zrun implements only the default, {}",
                                  name_of(key), describe(found), describe(value)));
}

std::vector<std::string> Section::reject_misspelt_keys() {
  constexpr size_t max_examined = 200;  // More than are ever shown or accepted.
  const std::vector<std::string_view> known(known_.begin(), known_.end());
  std::vector<std::string> others;
  for (const auto& [key, value] : object_.items()) {
    if (findings_.errors.size() + others.size() >= max_examined) break;
    if (known_.contains(key) || is_comment(key)) continue;
    if (const std::optional<std::string_view> meant = meant_key(key, known)) {
      findings_.add_error(fmt::format("unknown key {}; did you mean '{}'?", in_quotes(name_of(key)), *meant));
    } else {
      others.push_back(key);
    }
  }
  return others;
}

void Section::reject_unread_keys() {
  for (const std::string& key : reject_misspelt_keys()) {
    findings_.add_error(
        fmt::format("unknown key {}; docs/deepspeed-config.md lists the keys", in_quotes(name_of(key))));
  }
}

void Section::set_aside_unread_keys(LeftoverKeys& leftovers) {
  std::vector<std::string_view> result_keys;
  for (const Key<Config>& key : config_keys()) {
    if (key.resume.on_change != OnResume::allowed) result_keys.push_back(key.name);
  }
  for (const std::string& key : reject_misspelt_keys()) {
    findings_.collect_errors([&] {
      if (const std::optional<std::string_view> meant = meant_key(key, result_keys)) {
        throw InputError("unknown key {}, which DeepSpeed does not read; set {} in the YAML config instead",
                         in_quotes(key), *meant);
      }
      leftovers.add(key, findings_.file);
    });
  }
}

}  // namespace zrun
