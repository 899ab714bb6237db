#pragma once

#include "core/file_system.h"

namespace zrun {

// Memory that some processes share: a host's, or a control group's.
struct MemoryPool {
  std::string id;  // The same for all processes of a host that share it.
  bool is_container = false;
  int64_t free_bytes = 0;  // With the file cache, which the kernel gives up.
  int64_t swap_bytes = 0;
};

// Those that bound this process; none where the system does not say. Tests give another `root`.
std::vector<MemoryPool> memory_pools(const Path& root = "/");

// The most that this process has had in memory at once.
int64_t peak_resident_bytes();

}  // namespace zrun
