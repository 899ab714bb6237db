#include "runtime/session/hardware/host_cores.h"

#include <sched.h>
#include <unistd.h>

#include <fstream>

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

// A container often sees all cores of a large host, while its CPU quota covers only a few.
std::optional<double> container_quota() {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)) {
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::optional(quota / period) : std::nullopt;
}

}  // namespace

int share_of_cores(const CoreSet& own, std::span<const CoreSet> on_host, std::optional<double> quota_cores) {
  const auto sharers =
      std::ranges::count_if(on_host, [&](const CoreSet& other) { return (own & other).any(); });
  double share = static_cast<double>(own.count()) / static_cast<double>(std::max<int64_t>(sharers, 1));
  if (quota_cores) share = std::min(share, *quota_cores / static_cast<double>(on_host.size()));
  return std::max(static_cast<int>(share), 1);
}

WithoutBinding::WithoutBinding() : bound_(cores_of(0)) {
  if (std::getenv("OMPI_COMM_WORLD_RANK") != nullptr) run_on(bound_ | cores_of(::getppid()));
}

WithoutBinding::~WithoutBinding() { run_on(bound_); }

int usable_cores() {
  const CoreSet own = cores_of(0);
  return share_of_cores(own, {&own, 1}, container_quota());
}

int default_threads(JobControl& job, const Notify& notify) {
  const CoreSet own = cores_of(0);
  const std::string host = host_name();
  std::vector<CoreSet> on_host;
  for (const std::string& report : job.exchange(own.to_string() + host)) {
    if (report.substr(own.size()) == host) on_host.emplace_back(report, 0, own.size());
  }
  const std::optional<double> quota = container_quota();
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
