#pragma once

#include <yaml-cpp/yaml.h>

#include <initializer_list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/file_system.h"
#include "runtime/config/config_keys.h"

namespace zrun {

constexpr std::string_view no_replacement =
    "zrun lacks this feature, so use another trainer if the job depends on it";

// Another trainer's key that would change the result. The advice must lead to the job that the user wanted.
class UnsupportedKey : public InputError {
 public:
  explicit UnsupportedKey(std::string_view key, std::string_view advice = no_replacement)
      : InputError("{} is not supported; {}", key, advice) {}
};

// Long lists of keys are written as one string.
std::vector<std::string_view> split_names(std::string_view names, char separator = ' ');

// The value of one key. Each reader throws an InputError that says what the key needs and what it got.
class ConfigValue {
 public:
  ConfigValue(std::string key, const YAML::Node& node) : key_(std::move(key)), node_(node) {}

  const std::string& key() const { return key_; }
  const YAML::Node& node() const { return node_; }
  bool is(std::string_view word) const;
  // Null, false, zero or empty, which are the ways to leave a feature off.
  bool is_off() const;
  // Accepts what axolotl does: YAML's words, 1 and 0, t and f, y and n.
  std::optional<bool> as_flag() const;
  // For keys that have no reader. A single text counts as a list.
  void require_type(ValueType type) const;

  bool flag(std::string_view wanted = "true or false") const;
  bool flag_or_auto() const { return is("auto") || flag("true, false or auto"); }
  bool is_on() const { return !is_off() && flag(); }
  std::string text() const;
  std::vector<std::string> texts() const;  // A list, or a single text.
  std::vector<std::string> texts_unless_off() const {
    return is_off() ? std::vector<std::string>() : texts();
  }
  // The members of a mapping, each named KEY.MEMBER. A value that is off has none.
  std::vector<std::pair<std::string, ConfigValue>> members() const;
  std::string scalar_as_json() const;
  Path path() const;
  int64_t integer(int64_t minimum, int64_t maximum) const;
  int64_t bytes() const;
  double non_negative() const;
  double positive() const;
  double fraction() const;           // [0, 1)
  double ratio() const;              // [0, 1]
  double count_or_fraction() const;  // A whole number, or a number in [0, 1).

  // `unsupported` lists values that other trainers accept, so that the error does not call them mistakes.
  template <class Choice>
  Choice choice(std::initializer_list<std::pair<std::string_view, Choice>> choices,
                std::initializer_list<std::string_view> unsupported = {}) const {
    std::vector<std::string_view> names;
    for (const auto& [name, chosen] : choices) {
      if (is(name)) return chosen;
      names.push_back(name);
    }
    reject_choice(names, unsupported);
  }

  [[noreturn]] void reject(std::string_view wanted) const;

 private:
  std::optional<bool> yaml_flag() const;
  std::optional<double> parsed_number() const;
  [[noreturn]] void reject_choice(const std::vector<std::string_view>& names,
                                  std::initializer_list<std::string_view> unsupported) const;

  std::string key_;
  YAML::Node node_;
};

}  // namespace zrun
