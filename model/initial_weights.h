#pragma once

#include "compute/device.h"
#include "sharding/layout.h"

namespace zrun {

// Fills `out` with the initial values of these elements of the parameter. A value depends only on the seed,
// the parameter's name and the element's index, so it is the same at any number of ranks.
void draw_initial_weights(Stream& stream, const Parameter& parameter, uint64_t seed, Range elements,
                          const Tensor& out);

}  // namespace zrun
