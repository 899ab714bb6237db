#pragma once

#include "runtime/config/config_value.h"

// Readers for the keys that change the tokenizer.
namespace zrun {

void read_tokens(Config& config, const ConfigValue& value);
void read_special_tokens(Config& config, const ConfigValue& value);
void read_token_overrides(Config& config, const ConfigValue& value);

// The keys' values as checkpoints record them.
std::string record_tokens(const Config& config);
std::string record_token_overrides(const Config& config);

}  // namespace zrun
