#pragma once

#include "runtime/config/config_checks.h"

namespace zrun {

// Rewrites the value of pretraining_dataset, a path or a list, as entries of `datasets` with their lines.
std::vector<std::pair<YAML::Node, int>> pretraining_entries(const ConfigValue& value);

// Adds an error for each key that streamed data needs and lacks, or cannot have.
void check_streaming_keys(const Config& config, const GivenKeys& given, std::vector<std::string>& errors);

}  // namespace zrun
