#include "runtime/session/planning/host_memory.h"

#include <sys/stat.h>

#include <fstream>
#include <sstream>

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
  const char* mount;
  const char* limit;
  const char* usage;
  std::array<const char*, 3> reclaimable;
};
constexpr GroupFiles unified{
    "sys/fs/cgroup", "memory.max", "memory.current", {"active_file", "inactive_file", "slab_reclaimable"}};
constexpr GroupFiles legacy{"sys/fs/cgroup/memory",
                            "memory.limit_in_bytes",
                            "memory.usage_in_bytes",
                            {"total_active_file", "total_inactive_file", ""}};

int64_t swap_left(const Path& folder, int64_t limit, int64_t host_swap_bytes) {
  if (const auto own = number_in(folder / "memory.swap.max")) return std::min(*own, host_swap_bytes);
  const auto with_memory = number_in(folder / "memory.memsw.limit_in_bytes");
  return with_memory ? std::min(*with_memory - limit, host_swap_bytes) : host_swap_bytes;
}

// A limit binds the groups below it too. In a container the group's path may not exist, but its top does.
void add_groups(const Path& root, const GroupFiles& files, Path group, int64_t host_swap_bytes,
                std::vector<MemoryPool>& pools) {
  constexpr int64_t unlimited = int64_t{1} << 60;
  for (;; group = group.parent_path()) {
    const Path folder = root / files.mount / group;
    struct stat status{};
    if (const int64_t limit = number_in(folder / files.limit).value_or(unlimited);
        limit < unlimited && ::stat(folder.c_str(), &status) == 0) {
      int64_t used = number_in(folder / files.usage).value_or(0);
      for (const char* name : files.reclaimable) {
        used -= named_number(folder / "memory.stat", name).value_or(0);
      }
      pools.push_back({std::to_string(status.st_ino), true, limit - std::clamp<int64_t>(used, 0, limit),
                       swap_left(folder, limit, host_swap_bytes)});
    }
    if (group.empty()) return;
  }
}

}  // namespace

std::vector<MemoryPool> memory_pools(const Path& root) {
  std::vector<MemoryPool> pools;
  const int64_t swap_bytes = named_number(root / "proc/meminfo", "SwapFree:").value_or(0) * kibi;
  if (const auto available = named_number(root / "proc/meminfo", "MemAvailable:")) {
    pools.push_back({"host", false, *available * kibi, swap_bytes});
  }
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    const size_t path = line.find(":/");
    if (path == std::string::npos) continue;
    const std::string controllers = line.substr(0, path);
    if (controllers == "0:" || controllers.find("memory") != std::string::npos) {
      add_groups(root, controllers == "0:" ? unified : legacy, Path(line.substr(path + 1)).relative_path(),
                 swap_bytes, pools);
    }
  }
  return pools;
}

// Not getrusage, whose figure starts at that of the launcher.
int64_t peak_resident_bytes() { return named_number("/proc/self/status", "VmHWM:").value_or(0) * kibi; }

}  // namespace zrun
