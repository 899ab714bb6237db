#include "comm/rendezvous.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstring>
#include <fstream>

#include "core/error.h"
#include "core/hash.h"
#include "core/host_name.h"
#include "core/text.h"

namespace zrun {
namespace {

struct Launcher {
  const char* name;
  const char* rank_variable;
  const char* size_variable;
  const char* local_size_variable;
  // Their values are equal on all ranks of a job, and together identify the job.
  std::array<const char*, 2> identity_variables;
};

constexpr Launcher mpirun{"mpirun",
                          "OMPI_COMM_WORLD_RANK",
                          "OMPI_COMM_WORLD_SIZE",
                          "OMPI_COMM_WORLD_LOCAL_SIZE",
                          {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}};
constexpr Launcher mpiexec{
    "mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", {"PMI_JOBID", "MASTER_PORT"}};
// Neither MASTER_ADDR nor the count of restarts need be the same on all of torchrun's hosts.
constexpr Launcher torchrun{
    "torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", {"TORCHELASTIC_RUN_ID", "MASTER_PORT"}};
constexpr Launcher srun{"srun",
                        "SLURM_PROCID",
                        "SLURM_STEP_NUM_TASKS",
                        "SLURM_STEP_TASKS_PER_NODE",
                        {"SLURM_JOB_ID", "SLURM_STEP_ID"}};

// Finds the innermost launcher: mpirun or torchrun may run inside a Slurm step, and torchrun under mpirun.
const Launcher* find_launcher(const Environment& environment) {
  const auto has_started = [&](const Launcher& launcher) {
    return parse_number<int>(environment(launcher.rank_variable)) &&
           parse_number<int>(environment(launcher.size_variable));
  };
  if (has_started(torchrun) && !environment("TORCHELASTIC_RUN_ID").empty()) return &torchrun;
  // srun --mpi=pmi2 sets mpiexec's variables too.
  const bool pmi_is_slurms = has_started(mpiexec) && environment(mpiexec.local_size_variable).empty() &&
                             environment(mpiexec.rank_variable) == environment(srun.rank_variable) &&
                             environment(mpiexec.size_variable) == environment(srun.size_variable);
  for (const Launcher* launcher : {&mpirun, pmi_is_slurms ? &srun : &mpiexec, &torchrun, &srun}) {
    if (has_started(*launcher)) return launcher;
  }
  return nullptr;
}

std::optional<int> read_setting(const Environment& environment, const char* variable, int largest) {
  const std::string text = environment(variable);
  if (text.empty()) return std::nullopt;
  const int number = parse_number<int>(text).value_or(0);
  if (number < 1 || number > largest) {
    throw InputError("{} must be a whole number from 1 to {}, not {}", variable, largest, in_quotes(text));
  }
  return number;
}

// Takes a node list such as "rack[1-2]-gpu[08-11,14],spare". The names keep their leading zeros.
std::string first_slurm_host(std::string_view list) {
  std::string host;
  bool in_brackets = false;
  bool in_first_number = false;
  for (const char character : list) {
    if (character == '[' || character == ']') {
      in_brackets = in_first_number = character == '[';
    } else if (in_brackets) {
      in_first_number = in_first_number && character != '-' && character != ',';
      if (in_first_number) host += character;
    } else if (character == ',') {
      break;
    } else {
      host += character;
    }
  }
  return host;
}

bool is_loopback(const std::string& address) {
  return address == "localhost" || address == "::1" || address.starts_with("127.");
}

// The ports come from a hash, because two jobs on a host tend to have neighbouring ids, and torchrun itself
// holds MASTER_PORT. They lie below the ports that Linux and Kubernetes assign.
std::vector<uint16_t> ports_of(const std::string& identity) {
  constexpr int first_port = 20000;
  constexpr int port_count = 10000;
  std::vector<uint16_t> ports(4);
  std::memcpy(ports.data(), sha256(identity).data(), ports.size() * sizeof(uint16_t));
  for (uint16_t& port : ports) port = first_port + (port % port_count);
  return ports;
}

}  // namespace

std::string process_environment(const char* variable) {
  const char* value = std::getenv(variable);
  return value == nullptr ? "" : value;
}

Placement find_placement(const Environment& environment) {
  const Launcher* launcher = find_launcher(environment);
  const auto has = [&](const char* variable) { return !environment(variable).empty(); };
  // Open MPI's prterun gives only a rank, and may run inside a Slurm step. Other launchers of MPI do the
  // same.
  if (launcher == nullptr || (launcher == &srun && has("PRTE_LAUNCHED"))) {
    for (const char* variable : {"PMIX_RANK", "PMI_RANK", "PMI_ID", "MV2_COMM_WORLD_RANK"}) {
      if (const std::optional<int> rank = parse_number<int>(environment(variable))) {
        return {fmt::format("the launcher that set {}", variable), *rank, *rank + 1, true, false};
      }
    }
  }
  if (launcher == nullptr) return {};
  // Any MPI variables that torchrun's children inherit describe torchrun, not them.
  return {.launcher = launcher->name,
          .rank = parse_number<int>(environment(launcher->rank_variable)).value_or(0),
          .ranks = parse_number<int>(environment(launcher->size_variable)).value_or(1),
          .offers_mpi = !has("TORCHELASTIC_RUN_ID") &&
                        (has(mpirun.rank_variable) || has(mpiexec.rank_variable) || has("PMIX_RANK"))};
}

std::optional<std::string> describe_idle_allocation(const Environment& environment, int ranks) {
  const Launcher* launcher = find_launcher(environment);
  if (launcher == &srun) return std::nullopt;  // Slurm has been asked for a step of this size.
  const auto count = [&](const char* variable) {
    return parse_number<int>(environment(variable)).value_or(0);
  };
  const int tasks = count("SLURM_NTASKS");
  const int nodes = count("SLURM_JOB_NUM_NODES");
  const bool on_one_node =
      ranks == 1 || (launcher != nullptr && count(launcher->local_size_variable) == ranks);
  const bool idles_nodes = on_one_node && nodes > 1;
  if (!idles_nodes && 2 * ranks > tasks) return std::nullopt;
  return fmt::format("Slurm has allocated {}, and this job has only {}{}; start it with srun to use them all",
                     idles_nodes ? format_count(nodes, "node") : format_count(tasks, "task"),
                     format_count(ranks, "rank"), idles_nodes ? " on one of them" : "");
}

Rendezvous read_overrides(const Environment& environment) {
  Rendezvous rendezvous;
  if (const std::string address = environment("ZRUN_MASTER_ADDR"); !address.empty()) {
    rendezvous.addresses = {address};
    rendezvous.loopback_only = is_loopback(address);
  }
  if (const std::optional<int> port = read_setting(environment, "ZRUN_MASTER_PORT", UINT16_MAX)) {
    rendezvous.ports = {static_cast<uint16_t>(*port)};
  }
  if (const std::optional<int> seconds = read_setting(environment, "ZRUN_JOIN_TIMEOUT", INT_MAX)) {
    rendezvous.join_timeout = std::chrono::seconds(*seconds);
  }
  return rendezvous;
}

Rendezvous plan_rendezvous(const Environment& environment) {
  const Launcher* launcher = find_launcher(environment);
  expect(launcher != nullptr, "a launcher");
  const Placement placement = find_placement(environment);
  const auto refuse = [&](const std::string& advice) {
    return InputError("{} started {} processes, but they cannot find each other; {}", placement.launcher,
                      placement.ranks, advice);
  };
  if (placement.rank < 0 || placement.rank >= placement.ranks) {
    throw refuse(fmt::format("{} must be from 0 to {}, not {}", launcher->rank_variable, placement.ranks - 1,
                             placement.rank));
  }
  Rendezvous rendezvous = read_overrides(environment);
  rendezvous.rank = placement.rank;
  rendezvous.ranks = placement.ranks;

  const std::string local_size = environment(launcher->local_size_variable);
  if (rendezvous.addresses.empty()) {
    rendezvous.addresses = {launcher == &srun ? first_slurm_host(environment("SLURM_STEP_NODELIST"))
                                              : environment("MASTER_ADDR")};
    // In a job of several hosts, the first host may still call itself localhost.
    rendezvous.loopback_only = local_size.empty() && is_loopback(rendezvous.addresses.front());
  }
  rendezvous.loopback_only = rendezvous.loopback_only || parse_number<int>(local_size) == placement.ranks;
  if (rendezvous.loopback_only) rendezvous.addresses = {"127.0.0.1"};
  if (rendezvous.addresses.front().empty()) {
    throw refuse(
        "set ZRUN_MASTER_ADDR to the host of rank 0, or launch with the mpirun of the MPI that zrun was "
        "built with");
  }

  const auto [job, step] = launcher->identity_variables;
  const std::string identity = environment(job) + '\n' + environment(step);
  if (rendezvous.ports.empty()) {
    // Without an identity, two jobs would mix their ranks.
    if (identity == "\n") throw refuse("set ZRUN_MASTER_PORT to a free port that no other job uses");
    rendezvous.ports = ports_of(identity);
  }
  rendezvous.token = sha256(identity + '\n' + environment("ZRUN_JOB_SECRET"));
  return rendezvous;
}

std::string network_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network{};
  ::stat("/proc/self/ns/net", &network);
  return fmt::format("{} {} {}", host_name(), boot, network.st_ino);
}

std::vector<std::string> own_addresses() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  std::vector<std::string> addresses;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP) continue;
    const int family = entry->ifa_addr->sa_family;
    if (family != AF_INET && family != AF_INET6) continue;
    std::array<char, NI_MAXHOST> text{};
    const socklen_t size = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    if (::getnameinfo(entry->ifa_addr, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) != 0) {
      continue;
    }
    // A link-local address names an interface of this host, which means nothing to another.
    if (std::strchr(text.data(), '%') == nullptr) addresses.emplace_back(text.data());
  }
  return addresses;
}

std::string random_token() {
  std::string bytes(32, '\0');
  if (::getentropy(bytes.data(), bytes.size()) != 0) {
    throw SystemError("cannot get random bytes from the kernel: {}", std::strerror(errno));
  }
  return to_hex(bytes);
}

}  // namespace zrun
