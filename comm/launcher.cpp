#include "comm/launcher.h"

#include <fmt/ranges.h>

#include <future>
#include <sstream>
#include <thread>

#include "comm/mpi_communicator.h"
#include "comm/nccl_communicator.h"
#include "comm/single_rank.h"
#include "core/host_name.h"

namespace zrun {
namespace {

using namespace std::chrono_literals;
using std::chrono::milliseconds;

// Ranks that MPI has joined are all running, so only a barred way takes them long. By default this is 10 s.
milliseconds patience_for_connecting(milliseconds for_joining) {
  return std::max<milliseconds>(for_joining / 30, 2s);
}

std::string write_invitation(uint16_t port, const Rendezvous& rendezvous) {
  return fmt::format("{} {} {}", port, rendezvous.token, fmt::join(rendezvous.addresses, " "));
}

void read_invitation(const std::string& invitation, Rendezvous& rendezvous) {
  std::istringstream words(invitation);
  rendezvous.ports.resize(1);
  words >> rendezvous.ports.front() >> rendezvous.token;
  rendezvous.addresses.clear();
  for (std::string address; words >> address;) rendezvous.addresses.push_back(address);
}

// Collective, also where it throws.
std::unique_ptr<ControlPlane> connect_through(Communicator& job, Rendezvous rendezvous, ControlHooks hooks) {
  rendezvous.rank = job.rank();
  rendezvous.ranks = job.ranks();
  rendezvous.patience = patience_for_connecting(rendezvous.patience);
  const std::vector<std::string> networks = job.exchange(network_identity());
  if (job.rank() > 0) {
    const std::string invitation = job.exchange("").front();
    if (invitation.empty()) throw SystemError("rank 0 does not listen");
    read_invitation(invitation, rendezvous);
    if (networks[job.rank()] == networks.front()) rendezvous.addresses = {"127.0.0.1"};
    return join_control_plane(rendezvous, hooks);
  }
  rendezvous.loopback_only = std::ranges::count(networks, networks.front()) == job.ranks();
  if (rendezvous.ports.empty()) rendezvous.ports = {0};
  // Rather than the host's name, which often resolves to loopback or to the wrong network.
  if (rendezvous.addresses.empty()) rendezvous.addresses = own_addresses();
  bool has_invited = false;
  hooks.on_listening = [&](uint16_t port) {
    has_invited = true;
    job.exchange(write_invitation(port, rendezvous));
  };
  try {
    rendezvous.token = random_token();
    return join_control_plane(rendezvous, hooks);
  } catch (const Error&) {
    if (!has_invited) job.exchange("");
    throw;
  }
}

// MPI's start waits for every rank without a limit, and no control plane exists yet. This watches until
// `joined`. It counts its own waits, so that time in which the job is suspended is left out.
void watch_mpi_start(const std::future<void>& joined, const Placement& placement, milliseconds patience,
                     Alarm& alarm) {
  constexpr milliseconds period = 100ms;
  // The others speak only if rank 0 has not ended the job.
  const milliseconds limit = patience + (placement.rank == 0 ? 0s : 5s);
  for (milliseconds waited{}; waited < limit; waited += period) {
    if (joined.wait_for(period) == std::future_status::ready) return;
    if (waited == quiet_joining && placement.rank == 0 && alarm.options().notify) {
      alarm.options().notify(
          fmt::format("waiting for ranks to join{}",
                      placement.knows_ranks ? fmt::format("; there are to be {}", placement.ranks) : ""));
    }
  }
  const std::string message = fmt::format(
      "rank {} on {} has waited {:g} s for all {}ranks to start MPI; check that they started and can reach "
      "each other, or raise ZRUN_JOIN_TIMEOUT",
      placement.rank, host_name(), std::chrono::duration<double>(limit).count(),
      placement.knows_ranks ? fmt::format("{} ", placement.ranks) : "");
  alarm.raise({{ExitStatus::try_again, message}, placement.rank});
}

// Null under the launcher of another MPI, where each process finds itself alone.
std::unique_ptr<Communicator> join_over_mpi(const Placement& placement, const std::shared_ptr<Alarm>& alarm) {
  const Rendezvous overrides = read_overrides(process_environment);
  std::future<void> watcher;
  std::promise<void> joining;  // Its end releases the watcher.
  watcher = std::async(std::launch::async, [&, joined = joining.get_future()] {
    watch_mpi_start(joined, placement, overrides.patience, *alarm);
  });
  const std::shared_ptr<Communicator> job = make_mpi_communicator([alarm] { return alarm->failure(); });
  const bool has_all =
      placement.knows_ranks ? job->ranks() == placement.ranks : job->ranks() >= placement.ranks;
  if (!has_all) return nullptr;
  return job->ranks() == 1 ? make_single_rank_communicator() : watch_job(job, alarm, overrides);
}

// NCCL refuses two ranks of one host on one GPU. So each rank poses as a host, and they talk over loopback.
void pose_as_own_host(int rank) {
  ::setenv("NCCL_HOSTID", fmt::format("zrun-rank-{}", rank).c_str(), 1);
  ::setenv("NCCL_NET", "Socket", 1);
  ::setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  for (const char* feature : {"NCCL_NVLS_ENABLE", "NCCL_MNNVL_ENABLE"}) ::setenv(feature, "0", 1);
}

}  // namespace

bool ranks_share_gpu() { return process_environment("ZRUN_TEST_SHARE_GPU") == "1"; }

int launcher_rank() { return find_placement(process_environment).rank; }

std::unique_ptr<Communicator> join_job(const WatchOptions& options) {
  const Placement placement = find_placement(process_environment);
  if (placement.knows_ranks && placement.ranks <= 1) return make_single_rank_communicator();
  if (ranks_share_gpu()) pose_as_own_host(placement.rank);  // Before any thread can read the environment.
  const auto alarm = std::make_shared<Alarm>(placement.rank, options);
  if (placement.offers_mpi && !obstacle_to_mpi()) {
    if (std::unique_ptr<Communicator> job = join_over_mpi(placement, alarm)) return job;
  }
  if (!placement.knows_ranks) {
    throw InputError(
        "{} may have started other ranks, and this one cannot reach them over MPI; {}, or unset that "
        "variable to "
        "train alone",
        placement.launcher, obstacle_to_mpi().value_or("use mpirun, srun or torchrun"));
  }
  const std::shared_ptr<ControlPlane> plane =
      join_control_plane(plan_rendezvous(process_environment),
                         {.notify = options.notify,
                          .on_failure = [alarm](const JobFailure& failure) { alarm->raise(failure); }});
  return make_watched_job(plane, plane, alarm);
}

void require_cpu_collectives(const Communicator& job) {
  if (moves_tensors(job)) return;
  throw InputError(
      "{} started {} processes, but they cannot reach each other over MPI, which training on the CPU needs "
      "(GPUs need no MPI); {}",
      find_placement(process_environment).launcher, job.ranks(),
      obstacle_to_mpi().value_or(
          "launch with the mpirun of the MPI that zrun was built with, or with srun --mpi=pmix"));
}

std::unique_ptr<Communicator> watch_job(const std::shared_ptr<Communicator>& job,
                                        const std::shared_ptr<Alarm>& alarm, Rendezvous overrides) {
  // A plane that only some ranks have joined is dropped, and its failure is none of the job's.
  const auto is_kept = std::make_shared<std::atomic<bool>>(false);
  const auto on_failure = [is_kept, alarm](const JobFailure& failure) {
    if (*is_kept) alarm->raise(failure);
  };
  std::shared_ptr<ControlPlane> plane;
  std::string obstacle;
  try {
    plane = connect_through(*job, std::move(overrides), {.on_failure = on_failure});
  } catch (const Error& error) {
    obstacle = error.what();
  }
  for (const std::string& found : job->exchange(obstacle)) {
    if (found.empty()) continue;
    if (job->rank() == 0 && alarm->options().notify) {
      alarm->options().notify(
          warning("the job goes on unwatched, so a lost rank can make it hang: {}", found));
    }
    return make_watched_job(job, nullptr, alarm);
  }
  *is_kept = true;
  try {
    if (const std::exception_ptr meanwhile = plane->failure()) std::rethrow_exception(meanwhile);
  } catch (const JobFailure& failure) {
    alarm->raise(failure);
  }
  return make_watched_job(job, plane, alarm);
}

std::unique_ptr<Communicator> join_gpus(Communicator& job, Device& gpu, milliseconds timeout) {
  if (job.ranks() == 1) return make_single_rank_communicator();
  return watch_with(job, make_nccl_communicator(job, gpu, timeout));
}

}  // namespace zrun
