#pragma once

#include <map>
#include <set>

#include "runtime/config/config.h"
#include "runtime/config/config_value.h"

namespace zrun {

// A key that train.cfg or the command line sets to a valid value.
struct GivenKey {
  ConfigValue value;
  std::string place;
  bool is_flag = false;
};

using GivenKeys = std::map<std::string, GivenKey, std::less<>>;

struct DeepSpeedOutcome {
  std::set<std::string> supplied_keys;  // Those of train.cfg that the file sets.
  std::vector<std::string> faults;
};

// Adds what a ds_config.json says to a config whose own keys have been applied. See docs/deepspeed-config.md.
DeepSpeedOutcome apply_deepspeed_config(const Path& path, const GivenKeys& given, Config& config);

}  // namespace zrun
