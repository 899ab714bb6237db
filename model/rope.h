#pragma once

#include <vector>

#include "model/spec.h"

namespace zrun {

// [positions, head_size]: for each position the cosines of its angles, then their sines.
std::vector<float> rope_table(const RopeSpec& rope, int64_t head_size, int64_t positions);

}  // namespace zrun
