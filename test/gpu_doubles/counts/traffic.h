#pragma once

#include "test/gpu_doubles/threads.h"

namespace zrun::emulated {

// The bytes that a launch reads from and writes to the GPU's memory. It runs a few blocks from the middle of
// the grid, watches their accesses, and scales the result. Call it from a stream's work.
double measure_traffic(const Kernel& kernel);

}  // namespace zrun::emulated
