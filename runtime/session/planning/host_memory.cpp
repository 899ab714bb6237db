#include "runtime/session/planning/host_memory.h"

#include <fstream>
#include <sstream>

#include "core/control_groups.h"

namespace zrun {
namespace {

// Returns nothing for a missing file, or for "max".
std::optional<int64_t> number_in(const Path& path) {
  int64_t number = 0;
  return std::ifstream(path) >> number ? std::optional(number) : std::nullopt;
}

// From a file with a name and a number on each line.
std::optional<int64_t> named_number(const Path& path, std::string_view wanted) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string name;
    int64_t number = 0;
    if (words >> name >> number && name == wanted) return number;
  }
  return std::nullopt;
}

// The names in version 2 of control groups, or in version 1.
struct GroupFiles {
  const char* limit;
  const char* usage;
  std::array<const char*, 3> reclaimable;
};
constexpr GroupFiles unified{
    "memory.max", "memory.current", {"active_file", "inactive_file", "slab_reclaimable"}};
constexpr GroupFiles legacy{
    "memory.limit_in_bytes", "memory.usage_in_bytes", {"total_active_file", "total_inactive_file", ""}};

int64_t swap_left(const Path& folder, int64_t limit, int64_t host_swap_bytes) {
  if (const auto own = number_in(folder / "memory.swap.max")) return std::min(*own, host_swap_bytes);
  const auto with_memory = number_in(folder / "memory.memsw.limit_in_bytes");
  return with_memory ? std::min(*with_memory - limit, host_swap_bytes) : host_swap_bytes;
}

// Returns nothing for a group without a limit.
std::optional<MemoryPool> pool_of(const ControlGroup& group, int64_t host_swap_bytes) {
  constexpr int64_t unlimited = int64_t{1} << 60;
  const GroupFiles& files = number_in(group.folder / unified.limit) ? unified : legacy;
  const int64_t limit = number_in(group.folder / files.limit).value_or(unlimited);
  if (limit >= unlimited) return std::nullopt;
  int64_t used = number_in(group.folder / files.usage).value_or(0);
  for (const char* name : files.reclaimable) {
    used -= named_number(group.folder / "memory.stat", name).value_or(0);
  }
  return MemoryPool{group.id, true, limit - std::clamp<int64_t>(used, 0, limit),
                    swap_left(group.folder, limit, host_swap_bytes)};
}

}  // namespace

std::vector<MemoryPool> memory_pools(const Path& root) {
  std::vector<MemoryPool> pools;
  const int64_t swap_bytes = named_number(root / "proc/meminfo", "SwapFree:").value_or(0) * kibi;
  if (const auto available = named_number(root / "proc/meminfo", "MemAvailable:")) {
    pools.push_back({"host", false, *available * kibi, swap_bytes});
  }
  for (const ControlGroup& group : control_groups("memory", root)) {
    if (const auto pool = pool_of(group, swap_bytes)) pools.push_back(*pool);
  }
  return pools;
}

// Not getrusage, whose figure starts at that of the launcher.
int64_t peak_resident_bytes() { return named_number("/proc/self/status", "VmHWM:").value_or(0) * kibi; }

int64_t resident_shared_bytes() { return named_number("/proc/self/status", "RssShmem:").value_or(0) * kibi; }

}  // namespace zrun
