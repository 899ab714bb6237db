#include "comm/launcher.h"

#include <array>
#include <charconv>
#include <cstdlib>
#include <optional>

#include "comm/mpi_communicator.h"
#include "comm/thread_communicator.h"

namespace zrun {
namespace {

struct Launcher {
  const char* name;
  const char* rank_variable;
  const char* size_variable;
};

// The innermost first: mpirun or torchrun may well run inside a Slurm step.
constexpr std::array launchers{Launcher{"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                               Launcher{"mpiexec", "PMI_RANK", "PMI_SIZE"},
                               Launcher{"torchrun", "RANK", "WORLD_SIZE"},
                               Launcher{"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}};

std::optional<int> number_in(const char* variable) {
  const char* text = std::getenv(variable);
  if (text == nullptr) return std::nullopt;
  int number = 0;
  if (std::from_chars(text, text + std::char_traits<char>::length(text), number).ec != std::errc{}) {
    return std::nullopt;
  }
  return number;
}

struct Placement {
  const char* launcher = "";
  int rank = 0;
  int ranks = 1;
};

Placement find_placement() {
  for (const Launcher& launcher : launchers) {
    const std::optional<int> rank = number_in(launcher.rank_variable);
    const std::optional<int> ranks = number_in(launcher.size_variable);
    if (rank && ranks) return {launcher.name, *rank, *ranks};
  }
  return {};
}

}  // namespace

int launcher_rank() { return find_placement().rank; }

std::unique_ptr<Communicator> join_job() {
  const Placement placement = find_placement();
  const bool offers_mpi =
      number_in("OMPI_COMM_WORLD_RANK") || number_in("PMIX_RANK") || number_in("PMI_RANK");
  std::unique_ptr<Communicator> communicator = offers_mpi && placement.ranks > 1
                                                   ? make_mpi_communicator()
                                                   : std::move(make_thread_communicators(1).front());
  // Otherwise every process would train alone, into the same folder.
  if (communicator->ranks() != placement.ranks) {
    throw InputError(
        "{} started {} processes, but they cannot reach each other over MPI; launch with the mpirun of the "
        "MPI "
        "that zrun was built with, or with srun --mpi=pmix",
        placement.launcher, placement.ranks);
  }
  return communicator;
}

}  // namespace zrun
