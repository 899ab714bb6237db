#pragma once

#include <set>

#include "core/json.h"
#include "runtime/config/unknown_keys.h"

namespace zrun {

// The errors and the ignored keys of a ds_config.json.
struct Findings {
  std::string file;
  std::vector<std::string> errors;
  std::vector<std::string> ignored_keys;

  void add_error(std::string_view text) { errors.push_back(fmt::format("{}: {}", file, text)); }

  template <class Action>
  void collect_errors(const Action& action) {
    try {
      action();
    } catch (const InputError& error) {
      add_error(error.what());
    }
  }
};

// Reads a JSON object that may have comments and trailing commas, as DeepSpeed allows. A duplicate key is
// added to the findings, and any other error throws.
Json read_relaxed_json(const Path& path, Findings& findings);

// One object of a ds_config.json. It remembers which keys were read, so that the others can be rejected.
class Section {
 public:
  Section(const Json& object, std::string prefix, Findings& findings)
      : object_(object), prefix_(std::move(prefix)), findings_(findings) {}

  // The full name, such as optimizer.params.lr.
  std::string name_of(std::string_view key) const { return prefix_ + std::string(key); }
  bool empty() const { return object_.empty(); }

  // Null if the key is absent.
  const Json& take(std::string_view key);
  // Nothing if the key is absent or "auto".
  std::optional<ConfigValue> explicit_value(std::string_view key);
  // Calls use(value) if there is an explicit value, and records an InputError that it throws.
  void read(std::string_view key, const std::function<void(const ConfigValue&)>& use);
  // Empty if the key is absent.
  Section section(std::string_view key);

  // For keys that cannot change the result. `names` are separated by spaces.
  void ignore(ValueType type, std::string_view names);
  // For features that zrun lacks, which are accepted while they are off.
  void require_off(std::string_view names, std::string_view advice = no_replacement);
  // For options where zrun implements only DeepSpeed's default.
  void require_default(std::string_view key, const Json& value);
  void reject_unread_keys();
  // For the top level, where DeepSpeed ignores what it does not know. Only clear mistakes are rejected.
  void set_aside_unread_keys(LeftoverKeys& leftovers);

 private:
  // Returns the unread keys that are not comments and resemble no known one, and rejects the misspelt ones.
  std::vector<std::string> reject_misspelt_keys();

  const Json& object_;
  std::string prefix_;
  Findings& findings_;
  std::set<std::string_view> known_;
};

// Wraps a JSON value for the readers of the key table. Arrays and objects lose their contents.
ConfigValue as_config_value(std::string name, const Json& value);

bool is_auto(const Json& value);
// Null, false, zero, empty, "none", "auto", or an object whose `enabled` is one of those.
bool is_off(const Json& value);

}  // namespace zrun
