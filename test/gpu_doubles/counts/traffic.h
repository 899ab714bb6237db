#pragma once

#include "test/gpu_doubles/threads.h"

namespace zrun::emulated {

// The bytes that a launch reads from and writes to the GPU's memory. It runs a few blocks from the middle of
// the grid, watches their accesses, and scales the result. Call it from a stream's work.
double measure_traffic(const Kernel& kernel);

// For a read that the compiler's hooks do not see.
void note_read(const void* address, size_t bytes);

}  // namespace zrun::emulated
