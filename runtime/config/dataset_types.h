#pragma once

#include "runtime/config/config_keys.h"

// The dataset keys whose meaning depends on the dataset's type.
namespace zrun {

// Reads `type`: a name with an optional style, as in alpaca:chat, or a mapping that defines a format.
void read_dataset_type(DatasetEntry& entry, const ConfigValue& value);

// Applies the keys of `entry.pending` to the rest of the entry, and adds notices for those that have no
// effect. Throws an InputError if they contradict each other.
void settle_dataset_keys(DatasetEntry& entry, Config& config);

}  // namespace zrun
