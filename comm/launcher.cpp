#include "comm/launcher.h"

#include <fmt/ranges.h>

#include <future>
#include <sstream>

#include "comm/control_plane.h"
#include "comm/mpi_communicator.h"
#include "comm/nccl_communicator.h"
#include "core/host_name.h"

namespace zrun {
namespace {

using namespace std::chrono_literals;
using std::chrono::milliseconds;

// Ranks that MPI has joined are all running, so only a blocked port can delay them. The default is 10 s.
milliseconds connect_timeout(milliseconds join_timeout) {
  return std::max<milliseconds>(join_timeout / 30, 2s);
}

std::string encode_endpoint(uint16_t port, const Rendezvous& rendezvous) {
  return fmt::format("{} {} {}", port, rendezvous.token, fmt::join(rendezvous.addresses, " "));
}

void decode_endpoint(const std::string& endpoint, Rendezvous& rendezvous) {
  std::istringstream words(endpoint);
  rendezvous.ports.resize(1);
  words >> rendezvous.ports.front() >> rendezvous.token;
  rendezvous.addresses.clear();
  for (std::string address; words >> address;) rendezvous.addresses.push_back(address);
}

// Collective, even when it throws. Rank 0 sends its address to the other ranks through `job`.
std::unique_ptr<JobControl> connect_through(JobControl& job, Rendezvous rendezvous, ControlHooks hooks) {
  rendezvous.rank = job.rank();
  rendezvous.ranks = job.ranks();
  rendezvous.join_timeout = connect_timeout(rendezvous.join_timeout);
  const std::vector<std::string> networks = job.exchange(network_identity());
  if (job.rank() > 0) {
    const std::string endpoint = job.exchange("").front();
    if (endpoint.empty()) throw SystemError("rank 0 cannot listen for connections");
    decode_endpoint(endpoint, rendezvous);
    if (networks[job.rank()] == networks.front()) rendezvous.addresses = {"127.0.0.1"};
    return join_control_plane(rendezvous, hooks);
  }
  rendezvous.loopback_only = std::ranges::count(networks, networks.front()) == job.ranks();
  if (rendezvous.ports.empty()) rendezvous.ports = {0};
  // The host's name is not used, because it often resolves to loopback or to the wrong network.
  if (rendezvous.addresses.empty()) rendezvous.addresses = own_addresses();
  bool has_announced = false;
  hooks.on_listening = [&](uint16_t port) {
    has_announced = true;
    job.exchange(encode_endpoint(port, rendezvous));
  };
  try {
    rendezvous.token = random_token();
    return join_control_plane(rendezvous, hooks);
  } catch (const Error&) {
    if (!has_announced) job.exchange("");
    throw;
  }
}

// MPI_Init waits for every rank without a timeout, and no control plane exists yet, so this enforces the join
// timeout. It adds up its own waits, so that time during which the job is suspended does not count.
void watch_mpi_start(const std::future<void>& joined, const Placement& placement, milliseconds join_timeout,
                     FailureLatch& latch) {
  constexpr milliseconds period = 100ms;
  // The other ranks wait longer, so that they report only if rank 0 has not ended the job.
  const milliseconds limit = join_timeout + (placement.rank == 0 ? 0s : 5s);
  for (milliseconds waited{}; waited < limit; waited += period) {
    if (joined.wait_for(period) == std::future_status::ready) return;
    if (waited == join_notice_delay && placement.rank == 0 && latch.options().notify) {
      latch.options().notify(
          fmt::format("waiting for ranks to join{}",
                      placement.knows_ranks ? fmt::format("; {} are expected", placement.ranks) : ""));
    }
  }
  const std::string message = fmt::format(
      "rank {} on {} has waited {:g} s for all {}ranks to start MPI; check that they started and can reach "
      "each other, or raise ZRUN_JOIN_TIMEOUT",
      placement.rank, host_name(), std::chrono::duration<double>(limit).count(),
      placement.knows_ranks ? fmt::format("{} ", placement.ranks) : "");
  latch.raise({{ExitStatus::try_again, message}, placement.rank});
}

// Returns null under the launcher of a different MPI, where each process sees a world of one rank.
std::unique_ptr<JobControl> join_over_mpi(const Placement& placement,
                                          const std::shared_ptr<FailureLatch>& latch) {
  const Rendezvous overrides = read_overrides(process_environment);
  std::future<void> watcher;
  std::promise<void> joining;  // Destroying it releases the watcher.
  watcher = std::async(std::launch::async, [&, joined = joining.get_future()] {
    watch_mpi_start(joined, placement, overrides.join_timeout, *latch);
  });
  const std::shared_ptr<Communicator> job = make_mpi_communicator([latch] { return latch->failure(); });
  const bool has_all =
      placement.knows_ranks ? job->ranks() == placement.ranks : job->ranks() >= placement.ranks;
  if (!has_all) return nullptr;
  if (job->ranks() == 1) return make_single_rank_communicator();
  return watch_job(job, latch, overrides);
}

// NCCL refuses two ranks of one host on one GPU, so each rank claims to be a host and uses loopback sockets.
void set_own_nccl_host_id(int rank) {
  ::setenv("NCCL_HOSTID", fmt::format("zrun-rank-{}", rank).c_str(), 1);
  ::setenv("NCCL_NET", "Socket", 1);
  ::setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  for (const char* feature : {"NCCL_NVLS_ENABLE", "NCCL_MNNVL_ENABLE"}) ::setenv(feature, "0", 1);
}

}  // namespace

bool ranks_share_gpu() { return process_environment("ZRUN_TEST_SHARE_GPU") == "1"; }

int launcher_rank() { return find_placement(process_environment).rank; }

std::unique_ptr<JobControl> join_job(const WatchOptions& options) {
  const Placement placement = find_placement(process_environment);
  if (placement.knows_ranks && placement.ranks <= 1) return make_single_rank_communicator();
  if (ranks_share_gpu()) set_own_nccl_host_id(placement.rank);  // Before any thread can read the environment.
  const auto latch = std::make_shared<FailureLatch>(placement.rank, options);
  if (placement.offers_mpi && !why_mpi_is_unavailable()) {
    if (std::unique_ptr<JobControl> job = join_over_mpi(placement, latch)) return job;
  }
  if (!placement.knows_ranks) {
    throw InputError(
        "{} may have started other ranks, and this one cannot reach them over MPI; {}, or unset that "
        "variable to train alone",
        placement.launcher, why_mpi_is_unavailable().value_or("use mpirun, srun or torchrun"));
  }
  const std::shared_ptr<JobControl> plane =
      join_control_plane(plan_rendezvous(process_environment),
                         {.notify = options.notify,
                          .on_failure = [latch](const JobFailure& failure) { latch->raise(failure); }});
  return make_watched_job(plane, plane, latch);
}

Communicator& require_cpu_collectives(JobControl& job) {
  if (Communicator* cpu = job.cpu_communicator()) return *cpu;
  throw InputError(
      "{} started {} processes, but they cannot reach each other over MPI, which training on the CPU needs "
      "(GPUs need no MPI); {}",
      find_placement(process_environment).launcher, job.ranks(),
      why_mpi_is_unavailable().value_or(
          "launch with the mpirun of the MPI that zrun was built with, or with srun --mpi=pmix"));
}

std::unique_ptr<JobControl> watch_job(const std::shared_ptr<JobControl>& job,
                                      const std::shared_ptr<FailureLatch>& latch, Rendezvous overrides) {
  // A plane that only some ranks have joined is discarded, and its failure does not fail the job.
  const auto is_kept = std::make_shared<std::atomic<bool>>(false);
  const auto on_failure = [is_kept, latch](const JobFailure& failure) {
    if (*is_kept) latch->raise(failure);
  };
  std::shared_ptr<JobControl> plane;
  std::string problem;
  try {
    plane = connect_through(*job, std::move(overrides), {.on_failure = on_failure});
  } catch (const Error& error) {
    problem = error.what();
  }
  for (const std::string& found : job->exchange(problem)) {
    if (found.empty()) continue;
    if (job->rank() == 0 && latch->options().notify) {
      latch->options().notify(
          warning("the ranks cannot monitor each other, so a lost rank can make the job hang: {}", found));
    }
    return make_watched_job(job, nullptr, latch);
  }
  *is_kept = true;
  try {
    if (const std::exception_ptr meanwhile = plane->failure()) std::rethrow_exception(meanwhile);
  } catch (const JobFailure& failure) {
    latch->raise(failure);
  }
  return make_watched_job(job, plane, latch);
}

std::unique_ptr<Communicator> join_gpus(JobControl& job, Device& gpu, milliseconds timeout) {
  if (job.ranks() == 1) return make_single_rank_communicator();
  return record_calls(make_nccl_communicator(job, gpu, timeout));
}

}  // namespace zrun
