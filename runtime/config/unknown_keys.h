#pragma once

#include <span>

#include "runtime/config/config_value.h"

// Tells a mistake from a leftover, among the keys that neither zrun nor axolotl reads.
namespace zrun {

// The key of `known` that is at most two edits from `name`, or that other trainers call `name`.
std::optional<std::string_view> meant_key(std::string_view name, std::span<const std::string_view> known);

// Throws if the user clearly meant this unknown top-level key to count.
void refuse_if_meant_to_count(const ConfigValue& value);

// The unknown keys that resemble no real one. They get one warning, as axolotl and DeepSpeed ignore them.
class LeftoverKeys {
 public:
  // Throws if there are more than any real config has.
  void add(std::string_view name, std::string place);
  // With strict: true, adds an error for each key instead of the warning.
  void report(Config& config, std::vector<std::string>& errors) const;

 private:
  std::vector<std::string> quoted_names_;
  std::vector<std::string> places_;
};

}  // namespace zrun
