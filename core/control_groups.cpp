#include "core/control_groups.h"

#include <sched.h>
#include <sys/stat.h>

#include <fstream>
#include <iterator>
#include <sstream>
#include <thread>

namespace zrun {
namespace {

bool lists_controller(const std::string& with_commas, std::string_view controller) {
  return ("," + with_commas + ",").find(fmt::format(",{},", controller)) != std::string::npos;
}

// The mount table writes a space or a backslash in octal, such as \040.
Path mount_table_path(std::string field) {
  for (size_t at = field.find('\\'); at < field.size(); at = field.find('\\', at + 1)) {
    const std::string digits = field.substr(at + 1, 3);
    field.replace(at, 4, 1, static_cast<char>(std::strtol(digits.c_str(), nullptr, 8)));
  }
  return field;
}

struct MountedGroup {
  Path mount_point;
  Path below;
};

// `controller` is empty for version 2. A container without a cgroup namespace knows its group by the host's
// path, but mounts only its own subtree.
std::vector<MountedGroup> mounts_showing(const Path& group, std::string_view controller, const Path& root) {
  std::vector<MountedGroup> mounts;
  std::ifstream table(root / "proc/self/mountinfo");
  for (std::string line; std::getline(table, line);) {
    // ID PARENT DEVICE SUBTREE MOUNT_POINT OPTIONS... - TYPE SOURCE CONTROLLERS
    std::istringstream words(line);
    const std::vector<std::string> fields(std::istream_iterator<std::string>(words), {});
    const bool is_wanted = controller.empty() ? line.find(" - cgroup2 ") != std::string::npos
                                              : line.find(" - cgroup ") != std::string::npos &&
                                                    lists_controller(fields.back(), controller);
    if (!is_wanted || fields.size() < 5) continue;
    const Path below = group.lexically_relative(mount_table_path(fields[3]));
    if (!below.empty() && *below.begin() != "..") mounts.push_back({mount_table_path(fields[4]), below});
  }
  // Sandboxes may have the usual folders without listing them as mounts.
  if (mounts.empty()) {
    mounts.push_back({Path("/sys/fs/cgroup") / controller, group.lexically_normal().relative_path()});
  }
  return mounts;
}

void add_with_ancestors(const Path& top, Path below, std::vector<ControlGroup>& groups) {
  for (;; below = below.parent_path()) {
    if (struct stat status{}; ::stat((top / below).c_str(), &status) == 0) {
      const std::string id = fmt::format("{}:{}", status.st_dev, status.st_ino);
      if (std::ranges::count(groups, id, &ControlGroup::id) == 0) groups.push_back({id, top / below});
    }
    if (below.empty()) return;
  }
}

}  // namespace

std::vector<ControlGroup> control_groups(std::string_view controller, const Path& root) {
  std::vector<ControlGroup> groups;
  std::ifstream memberships(root / "proc/self/cgroup");
  std::string hierarchy;
  std::string controllers;
  std::string group;
  while (std::getline(memberships, hierarchy, ':') && std::getline(memberships, controllers, ':') &&
         std::getline(memberships, group)) {
    if (!controllers.empty() && !lists_controller(controllers, controller)) continue;
    for (const MountedGroup& mount : mounts_showing(group, controllers.empty() ? "" : controller, root)) {
      add_with_ancestors(root / mount.mount_point.relative_path(), mount.below, groups);
    }
  }
  return groups;
}

std::vector<CpuQuota> cpu_quotas(const Path& root) {
  std::vector<CpuQuota> quotas;
  for (const ControlGroup& group : control_groups("cpu", root)) {
    // Without a quota, version 2 says "max" and version 1 says -1.
    double quota = 0;
    double period = 0;
    if (!(std::ifstream(group.folder / "cpu.max") >> quota >> period)) {
      std::ifstream(group.folder / "cpu.cfs_quota_us") >> quota;
      std::ifstream(group.folder / "cpu.cfs_period_us") >> period;
    }
    if (quota > 0 && period > 0) quotas.push_back({group.id, quota / period});
  }
  return quotas;
}

int usable_cores(const Path& root) {
  cpu_set_t allowed;
  const bool is_known = ::sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  double cores = is_known ? CPU_COUNT(&allowed) : static_cast<int>(std::thread::hardware_concurrency());
  for (const CpuQuota& quota : cpu_quotas(root)) cores = std::min(cores, quota.cores);
  return std::max(static_cast<int>(cores), 1);
}

}  // namespace zrun
