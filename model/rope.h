#pragma once

#include <vector>

#include "model/spec.h"

namespace zrun {

struct RopeTable {
  // [positions, channels]: for each position, the cosines of its angles and then their sines.
  std::vector<float> values(int64_t positions) const;
  bool operator==(const RopeTable&) const = default;

  RopeSpec rope;
  int64_t channels = 0;  // How many of a head's channels rotate.
};

}  // namespace zrun
