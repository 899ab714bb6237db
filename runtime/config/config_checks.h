#pragma once

#include <map>
#include <set>

#include "runtime/config/config.h"
#include "runtime/config/config_value.h"
#include "runtime/config/unknown_keys.h"

// The steps of load_config that follow once each key has been read on its own.
namespace zrun {

// A key that the config file or the command line sets to a valid value.
struct GivenKey {
  ConfigValue value;
  std::string place;
  bool is_override = false;
};

using GivenKeys = std::map<std::string, GivenKey, std::less<>>;

// Null if the key is not given, or its value is off.
inline const GivenKey* find_unless_off(const GivenKeys& given, std::string_view name) {
  const auto key = given.find(name);
  return key == given.end() || key->second.value.is_off() ? nullptr : &key->second;
}

// Applies a ds_config.json as docs/deepspeed-config.md describes. Returns the zrun keys that the file sets.
std::set<std::string> apply_deepspeed_config(const Path& path, const GivenKeys& given, Config& config,
                                             LeftoverKeys& leftovers, std::vector<std::string>& errors);

// The next three throw an InputError for a value that cannot work.
void apply_fsdp_keys(Config& config, const GivenKeys& given, LeftoverKeys& leftovers);
void apply_schedule_keys(Config& config, const GivenKeys& given);
void check_optimizer_arguments(const Config& config, const GivenKeys& given);

// Checks only the form of optim_args, which needs no other key.
void require_optimizer_arguments(const ConfigValue& value);

// The schedule's name and shape, as checkpoints store them.
std::string record_schedule(const Config& config);

// These do what FSDP's or DeepSpeed's `key` asks for, as nearly as zrun can, and add a notice if it differs.
void offload_parameters(Config& config, const GivenKeys& given, std::string_view key);
void replace_fp16_with_bf16(Config& config, std::string_view key);

// Fills in the parts of the tracking section that depend on the whole config and the command line.
void describe_for_trackers(Config& config, const GivenKeys& given, const Path& path,
                           const std::vector<Override>& overrides);

// Returns an error message for each combination of keys that cannot work.
std::vector<std::string> find_conflicts(const Config& config, const GivenKeys& given, RequiredKeys required);

// Adds the entry's sources to datasets or test_datasets, with the top-level keys applied to them.
void append_dataset(Config& config, DatasetEntry entry);

// Computes the settings that depend on several keys, and adds a notice for each key that has no effect.
void resolve_settings(Config& config, const GivenKeys& given, std::vector<std::string> without_effect);

}  // namespace zrun
