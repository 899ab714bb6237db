#pragma once

#include <set>

#include "core/json.h"
#include "runtime/config/config_value.h"

namespace zrun {

// What reading a ds_config.json has to tell.
struct Findings {
  std::string file;
  std::vector<std::string> faults;
  std::vector<std::string> idle_keys;

  void add_fault(std::string_view text) { faults.push_back(fmt::format("{}: {}", file, text)); }
};

// One object of a ds_config.json. It notes which keys were asked for, so that no other passes in silence.
class Section {
 public:
  using Names = std::initializer_list<std::string_view>;

  Section(const Json& object, std::string prefix, Findings& findings)
      : object_(object), prefix_(std::move(prefix)), findings_(findings) {}

  // From the top of the file, such as optimizer.params.lr.
  std::string name_of(std::string_view key) const { return prefix_ + std::string(key); }
  bool empty() const { return object_.empty(); }

  // Null if the key is absent.
  const Json& take(std::string_view key);
  // Nothing if the key is absent or "auto".
  std::optional<ConfigValue> explicit_value(std::string_view key);
  // Empty if the key is absent.
  Section section(std::string_view key);

  // Keys that cannot change the result.
  void ignore(Names keys);
  // Features that zrun lacks, which are accepted while they are off.
  void require_off(Names keys, std::string_view advice = "remove it");
  // Options of which zrun has only DeepSpeed's default.
  void require_default(std::string_view key, const Json& value);
  void refuse_the_rest();

 private:
  const Json& object_;
  std::string prefix_;
  Findings& findings_;
  std::set<std::string_view> known_;
};

// A JSON value as train.cfg's readers take it.
ConfigValue as_config_value(std::string name, const Json& value);

bool is_auto(const Json& value);
// Null, false, zero, empty, "none", "auto", or an object whose `enabled` is one of those.
bool is_off(const Json& value);

}  // namespace zrun
