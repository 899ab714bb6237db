#pragma once

#include <bitset>
#include <optional>
#include <span>

#include "comm/job_control.h"
#include "core/control_groups.h"
#include "core/text.h"

namespace zrun {

using CoreSet = std::bitset<1024>;

// A rank's share of its own cores, given the cores of all ranks on its host and its share of the quotas.
int share_of_cores(const CoreSet& own, std::span<const CoreSet> on_host, std::optional<double> quota_cores);

// Each quota is divided among the ranks in its group, which may be one rank or all on the host.
// `groups_on_host` names a group once for each of its ranks.
std::optional<double> share_of_quotas(std::span<const CpuQuota> own,
                                      std::span<const std::string> groups_on_host);

// mpirun binds a rank to one core or socket. While this object lives, the calling thread and the threads that
// it starts may use every core that mpirun may.
class WithoutBinding {
 public:
  WithoutBinding();
  ~WithoutBinding();
  WithoutBinding(const WithoutBinding&) = delete;
  WithoutBinding& operator=(const WithoutBinding&) = delete;

 private:
  CoreSet bound_;
};

// Collective. The threads that this rank can run without crowding the others.
int default_threads(JobControl& job, const Notify& notify);

}  // namespace zrun
