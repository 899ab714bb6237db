#include "runtime/session/hardware/host_cores.h"

#include <sched.h>
#include <unistd.h>

#include <sstream>

#include "core/host_name.h"

namespace zrun {
namespace {

// 0 is this process.
CoreSet cores_of(pid_t process) {
  cpu_set_t allowed;
  CoreSet cores;
  if (::sched_getaffinity(process, sizeof allowed, &allowed) != 0) return cores;
  for (size_t core = 0; core < cores.size(); ++core) cores[core] = CPU_ISSET(core, &allowed);
  return cores;
}

// On failure the thread keeps its affinity.
void run_on(const CoreSet& cores) {
  cpu_set_t allowed{};
  for (size_t core = 0; core < cores.size(); ++core) {
    if (cores[core]) CPU_SET(core, &allowed);
  }
  ::sched_setaffinity(0, sizeof allowed, &allowed);
}

}  // namespace

int share_of_cores(const CoreSet& own, std::span<const CoreSet> on_host, std::optional<double> quota_cores) {
  const auto sharers =
      std::ranges::count_if(on_host, [&](const CoreSet& other) { return (own & other).any(); });
  double share = static_cast<double>(own.count()) / static_cast<double>(std::max<int64_t>(sharers, 1));
  if (quota_cores) share = std::min(share, *quota_cores);
  return std::max(static_cast<int>(share), 1);
}

std::optional<double> share_of_quotas(std::span<const CpuQuota> own,
                                      std::span<const std::string> groups_on_host) {
  std::optional<double> least;
  for (const CpuQuota& quota : own) {
    const double share =
        quota.cores / static_cast<double>(std::ranges::count(groups_on_host, quota.group_id));
    least = std::min(least.value_or(share), share);
  }
  return least;
}

WithoutBinding::WithoutBinding() : bound_(cores_of(0)) {
  if (std::getenv("OMPI_COMM_WORLD_RANK") != nullptr) run_on(bound_ | cores_of(::getppid()));
}

WithoutBinding::~WithoutBinding() { run_on(bound_); }

int default_threads(JobControl& job, const Notify& notify) {
  const CoreSet own = cores_of(0);
  const std::vector<CpuQuota> quotas = cpu_quotas();
  const std::string host = host_name() + "\n";
  std::string own_report = host + own.to_string();
  for (const CpuQuota& quota : quotas) own_report += " " + quota.group_id;

  std::vector<CoreSet> on_host;
  std::vector<std::string> groups_on_host;
  for (const std::string& report : job.exchange(own_report)) {
    if (!report.starts_with(host)) continue;
    std::istringstream words(report.substr(host.size()));
    words >> on_host.emplace_back();
    for (std::string group; words >> group;) groups_on_host.push_back(group);
  }
  const std::optional<double> quota = share_of_quotas(quotas, groups_on_host);
  const int threads = share_of_cores(own, on_host, quota);

  const CoreSet launchers = cores_of(::getppid());
  const int unbound_threads = share_of_cores(launchers, std::vector(on_host.size(), launchers), quota);
  if (job.ranks() > 1 && unbound_threads > 2 * threads) {
    notify(fmt::format(
        "each rank is bound to few of the host's cores; launch with '--bind-to none' for {} threads a rank",
        unbound_threads));
  }
  return threads;
}

}  // namespace zrun
