#pragma once

#include "core/file_system.h"

// The limits that containers, Slurm and systemd set through Linux's control groups. Tests give another `root`
// for /proc and /sys.
namespace zrun {

struct ControlGroup {
  std::string id;  // The same for all processes of a host, whatever path they see the group under.
  Path folder;
};

// This process's group for a controller such as "cpu", and the ancestors that it can see, because their
// limits bind it too. A host may mix versions 1 and 2, so a folder need not have the controller's files.
std::vector<ControlGroup> control_groups(std::string_view controller, const Path& root = "/");

struct CpuQuota {
  std::string group_id;
  double cores = 0;
};

std::vector<CpuQuota> cpu_quotas(const Path& root = "/");

// The cores that this process may run on, within its tightest quota, and at least 1. A container often sees
// all cores of a large host, while its quota covers only a few.
int usable_cores(const Path& root = "/");

}  // namespace zrun
