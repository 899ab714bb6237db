#pragma once

#include <string_view>
#include <vector>

#include "runtime/config/config.h"
#include "runtime/config/config_value.h"

namespace zrun {

enum class KeyEffect { applied, none };

// An entry of `datasets` as it is written.
struct DatasetEntry {
  DatasetSource source;
  std::vector<Split> splits{Split{}};
  TemplateChoice chat_template;
};

// Each throws an InputError for a key that is unknown or unsupported, or a value that is wrong.
// A null value leaves the default.
KeyEffect apply_key(Config& config, const ConfigValue& value);
// Sets the supported `key` from a value that another file holds under a name of its own.
void apply_key_as(Config& config, std::string_view key, const ConfigValue& value);
KeyEffect apply_dataset_key(DatasetEntry& entry, const ConfigValue& value);

// Adds the entry's sources, once all top-level keys have been applied.
void append_dataset(Config& config, DatasetEntry entry);

// The keys that have an effect.
std::vector<std::string_view> supported_keys();
std::vector<std::string_view> supported_dataset_keys();

}  // namespace zrun
