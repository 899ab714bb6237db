#include "comm/mpi_communicator.h"

namespace zrun {

std::optional<std::string> why_mpi_is_unavailable() {
  return "run zrun without a launcher, or build it with -DZRUN_WITH_MPI=ON";
}

std::unique_ptr<Communicator> make_mpi_communicator(const FailureSource& /*failure*/) {
  throw InputError(
      "this zrun was built without MPI; run it without a launcher, or build with -DZRUN_WITH_MPI=ON");
}

}  // namespace zrun
