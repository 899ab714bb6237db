#pragma once

#include "runtime/config/config_keys.h"

// The keys of evaluation, the best model and sample generation, and the rules between them.
namespace zrun {

std::span<const Key<Config>> evaluation_keys();

// Returns an error message for each combination of these keys that cannot work.
std::vector<std::string> find_evaluation_conflicts(const Config& config);

// Fills in the defaults that depend on other keys, and adds a notice for each key that has no effect.
void resolve_evaluation_settings(Config& config);

}  // namespace zrun
