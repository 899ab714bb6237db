#pragma once

#include "core/json.h"

namespace zrun {

// A JSON object that may have comments and trailing commas, as DeepSpeed allows. A key that is set twice adds
// to `faults`; anything that stops the reading throws.
Json read_relaxed_json(const Path& path, std::vector<std::string>& faults);

}  // namespace zrun
