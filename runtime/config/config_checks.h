#pragma once

#include <map>
#include <set>

#include "runtime/config/config.h"
#include "runtime/config/config_value.h"

// The steps of load_config that follow once each key has been read on its own.
namespace zrun {

// A key that the config file or the command line sets to a valid value.
struct GivenKey {
  ConfigValue value;
  std::string place;
  bool is_override = false;
};

using GivenKeys = std::map<std::string, GivenKey, std::less<>>;

// Applies a ds_config.json as docs/deepspeed-config.md describes. Returns the zrun keys that the file sets.
std::set<std::string> apply_deepspeed_config(const Path& path, const GivenKeys& given, Config& config,
                                             std::vector<std::string>& errors);

// Returns an error message for each combination of keys that cannot work.
std::vector<std::string> find_conflicts(const Config& config, const GivenKeys& given, RequiredKeys required);

// Adds the entry's sources to the config, with the top-level keys applied to them.
void append_dataset(Config& config, DatasetEntry entry);

// Computes the settings that depend on several keys, and adds a notice for each key that has no effect.
void resolve_settings(Config& config, const GivenKeys& given, const std::vector<std::string>& ignored_keys);

}  // namespace zrun
