#pragma once

#include "runtime/config/config_keys.h"
#include "runtime/config/config_value.h"

namespace zrun {

// A key of axolotl that zrun does not act on. It is either ignored, because it cannot change the result, or
// unsupported, and then accepted only while its feature is off.
struct AxolotlKey {
  std::string_view name;
  ValueType type = ValueType::any;
  bool is_ignored = true;
  std::string_view advice;           // What to use instead of an unsupported key.
  std::string_view harmless_values;  // Other values that an unsupported key may have, separated by '|'.

  // Throws if the value has the wrong type, or if ignoring it would change the job.
  void require_harmless(const ConfigValue& value) const;
};

using AxolotlKeys = std::vector<AxolotlKey>;

const AxolotlKeys& axolotl_keys();
const AxolotlKeys& axolotl_dataset_keys();

}  // namespace zrun
