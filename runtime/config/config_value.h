#pragma once

#include <yaml-cpp/yaml.h>

#include <initializer_list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/file_system.h"

namespace zrun {

// A key of another trainer that would change the result.
class UnsupportedKey : public InputError {
 public:
  explicit UnsupportedKey(std::string_view key) : InputError("{} is not supported; remove it", key) {}
};

// The value of one key. Each reader throws an InputError that says what the key needs and what it got.
class ConfigValue {
 public:
  ConfigValue(std::string key, const YAML::Node& node) : key_(std::move(key)), node_(node) {}

  const std::string& key() const { return key_; }
  const YAML::Node& node() const { return node_; }
  bool is(std::string_view word) const;
  // Null, false, zero or empty: how a feature is left off.
  bool is_off() const;

  bool flag() const;
  std::string text() const;
  std::vector<std::string> texts() const;  // A list, or one text.
  // The members of a mapping, each under the name KEY.MEMBER.
  std::vector<std::pair<std::string, ConfigValue>> members() const;
  std::string scalar_as_json() const;
  Path path() const;
  int64_t integer(int64_t least, int64_t most) const;
  int64_t bytes() const;
  double non_negative() const;
  double positive() const;
  double fraction() const;        // [0, 1)
  double count_or_share() const;  // A whole number, or a number in [0, 1).

  // `unsupported` are values that other trainers know.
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
  // For a key whose supported values all mean the same.
  void require_one_of(std::initializer_list<std::string_view> names,
                      std::initializer_list<std::string_view> unsupported) const;

  [[noreturn]] void reject(std::string_view wanted) const;

 private:
  std::optional<bool> parsed_flag() const;
  std::optional<double> parsed_number() const;
  [[noreturn]] void reject_choice(const std::vector<std::string_view>& names,
                                  std::initializer_list<std::string_view> unsupported) const;

  std::string key_;
  YAML::Node node_;
};

}  // namespace zrun
