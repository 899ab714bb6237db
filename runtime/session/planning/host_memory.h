#pragma once

#include "core/file_system.h"

namespace zrun {

// Memory that some processes share: a host's, or a control group's.
struct MemoryPool {
  std::string id;  // The same for all processes of a host that share it.
  bool is_container = false;
  int64_t free_bytes = 0;  // Includes the page cache, which the kernel can reclaim.
  int64_t swap_bytes = 0;
};

// The pools that limit this process, if the system reports any. Tests give another `root`.
std::vector<MemoryPool> memory_pools(const Path& root = "/");

// This process's peak resident memory.
int64_t peak_resident_bytes();
int64_t resident_shared_bytes();

}  // namespace zrun
