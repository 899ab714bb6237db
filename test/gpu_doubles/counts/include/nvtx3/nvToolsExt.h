#pragma once

// The double of NVTX, through which the counter learns the operation that a launch belongs to.

namespace zrun::emulated {
inline const char* profiled_range = "";
}

// NOLINTBEGIN(readability-identifier-naming)
inline void nvtxRangePushA(const char* name) { zrun::emulated::profiled_range = name; }
inline void nvtxRangePop() { zrun::emulated::profiled_range = ""; }
// NOLINTEND(readability-identifier-naming)
