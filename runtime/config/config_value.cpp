#include "runtime/config/config_value.h"

#include <fmt/ranges.h>

#include <cmath>
#include <cstdlib>
#include <ranges>

#include "core/json.h"
#include "core/text.h"

namespace zrun {

std::vector<std::string_view> split_names(std::string_view names, char separator) {
  std::vector<std::string_view> parts;
  for (const auto part : std::views::split(names, separator)) parts.emplace_back(part.begin(), part.end());
  return parts;
}

bool ConfigValue::is(std::string_view word) const {
  return node_.IsScalar() && to_lower_ascii(trim(node_.Scalar())) == word;
}

bool ConfigValue::is_off() const {
  if (!node_.IsScalar()) return node_.size() == 0;
  return is("") || yaml_flag() == false || parsed_number() == 0.0;
}

std::optional<bool> ConfigValue::yaml_flag() const {
  if (is("true") || is("yes") || is("on")) return true;
  if (is("false") || is("no") || is("off")) return false;
  return std::nullopt;
}

std::optional<bool> ConfigValue::as_flag() const {
  if (is("t") || is("y") || parsed_number() == 1.0) return true;
  if (is("f") || is("n") || parsed_number() == 0.0) return false;
  return yaml_flag();
}

// yaml-cpp's own conversion depends on the locale, and reads 010 as eight.
std::optional<double> ConfigValue::parsed_number() const {
  if (!node_.IsScalar()) return std::nullopt;
  std::string digits(trim(node_.Scalar()));
  std::erase(digits, '_');
  if (digits.starts_with('+')) digits.erase(0, 1);
  const std::optional<double> number = parse_number<double>(digits);
  return number && std::isfinite(*number) ? number : std::nullopt;
}

void ConfigValue::require_type(ValueType type) const {
  const std::optional<double> number = parsed_number();
  const auto require = [&](bool holds, std::string_view wanted) {
    if (!holds) reject(wanted);
  };
  switch (type) {
    case ValueType::flag: flag(); break;
    case ValueType::flag_or_auto: flag_or_auto(); break;
    case ValueType::integer: require(number && *number == std::floor(*number), "a whole number"); break;
    case ValueType::number: require(number || is("inf") || is(".inf"), "a number"); break;
    case ValueType::text: text(); break;
    case ValueType::list: texts(); break;
    case ValueType::mapping: require(node_.IsMap(), "a mapping of keys to values"); break;
    case ValueType::any: break;
  }
}

bool ConfigValue::flag(std::string_view wanted) const {
  const std::optional<bool> value = as_flag();
  if (!value) reject(wanted);
  return *value;
}

std::string ConfigValue::text() const {
  if (!node_.IsScalar() || node_.Scalar().empty() || node_.Scalar().find('\0') != std::string::npos) {
    reject("a string");
  }
  return node_.Scalar();
}

std::vector<std::string> ConfigValue::texts() const {
  if (node_.IsScalar()) return {text()};
  if (!node_.IsSequence()) reject("a list of strings");
  std::vector<std::string> values;
  for (const YAML::Node& entry : node_) values.push_back(ConfigValue("each entry of " + key_, entry).text());
  return values;
}

std::vector<std::pair<std::string, ConfigValue>> ConfigValue::members() const {
  if (is_off()) return {};
  if (!node_.IsMap()) reject("indented 'key: value' lines");
  std::vector<std::pair<std::string, ConfigValue>> found;
  for (const auto& entry : node_) {
    const std::string name = ConfigValue("each key of " + key_, entry.first).text();
    found.emplace_back(name, ConfigValue(fmt::format("{}.{}", key_, printable_line(name)), entry.second));
  }
  return found;
}

// yaml-cpp tags a quoted value with "!".
std::string ConfigValue::scalar_as_json() const {
  if (node_.IsNull()) return "null";
  if (!node_.IsScalar()) reject("a string, a number, true or false");
  if (node_.Tag() != "!" && yaml_flag()) return flag() ? "true" : "false";
  if (node_.Tag() != "!" && parsed_number() && Json::accept(node_.Scalar())) return node_.Scalar();
  return Json(node_.Scalar()).dump(-1, ' ', false, Json::error_handler_t::replace);
}

Path ConfigValue::path() const {
  const std::string value = text();
  refuse_url(value, key_);
  const char* home = std::getenv("HOME");
  return home != nullptr && value.starts_with("~/") ? Path(home + value.substr(1)) : Path(value);
}

int64_t ConfigValue::integer(int64_t minimum, int64_t maximum) const {
  const std::optional<double> value = parsed_number();
  if (!value || *value != std::floor(*value) || *value < static_cast<double>(minimum) ||
      *value > static_cast<double>(maximum)) {
    reject(fmt::format("a whole number from {} to {}", minimum, maximum));
  }
  return static_cast<int64_t>(*value);
}

// A small number without a unit is almost certainly a mistake.
int64_t ConfigValue::bytes() const {
  const int64_t value = node_.IsScalar() ? parse_bytes(trim(node_.Scalar())).value_or(0) : 0;
  if (value < (parsed_number() ? mebi : 1)) reject("a size with its unit, such as 80GiB");
  return value;
}

double ConfigValue::non_negative() const {
  const double value = parsed_number().value_or(-1);
  if (value < 0) reject("a number, 0 or more");
  return value;
}

double ConfigValue::positive() const {
  const double value = parsed_number().value_or(0);
  if (value <= 0) reject("a number above 0");
  return value;
}

double ConfigValue::fraction() const {
  const double value = parsed_number().value_or(-1);
  if (value < 0 || value >= 1) reject("a number from 0 to below 1");
  return value;
}

double ConfigValue::ratio() const {
  const double value = parsed_number().value_or(-1);
  if (value < 0 || value > 1) reject("a number from 0 to 1");
  return value;
}

double ConfigValue::count_or_fraction() const {
  constexpr double largest = 1e12;
  const double value = parsed_number().value_or(-1);
  if (value < 0 || value > largest || (value >= 1 && value != std::floor(value))) {
    reject("a whole number, or a fraction below 1");
  }
  return value;
}

void ConfigValue::reject(std::string_view wanted) const {
  const std::string_view structure = node_.IsSequence() ? "a list" : "a mapping";
  const bool described = node_.IsScalar() || node_.IsNull();
  throw InputError("{} must be {}, not {}", key_, wanted,
                   described ? in_quotes(node_.Scalar()) : std::string(structure));
}

void ConfigValue::reject_choice(const std::vector<std::string_view>& names,
                                std::initializer_list<std::string_view> unsupported) const {
  const std::string wanted = fmt::format("{}{}", names.size() > 1 ? "one of " : "", fmt::join(names, ", "));
  if (std::ranges::any_of(unsupported, [&](std::string_view name) { return is(name); })) {
    throw InputError("{} {} is not supported; use {}", key_, in_quotes(node_.Scalar()), wanted);
  }
  reject(wanted);
}

}  // namespace zrun
