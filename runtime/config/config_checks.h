#pragma once

#include "runtime/config/deepspeed_config.h"

// What follows from several keys together, each of which is valid.
namespace zrun {

std::vector<std::string> faults_between_keys(const Config& config, const GivenKeys& given,
                                             RequiredKeys required);

// Works out the settings that depend on others, and adds the notices.
void settle_config(Config& config, const GivenKeys& given, const std::vector<std::string>& idle_keys);

}  // namespace zrun
