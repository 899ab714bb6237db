#include "comm/nccl_communicator.h"

namespace zrun {
namespace {

[[noreturn]] void refuse() {
  throw InputError(
      "this zrun was built without NCCL, which a job on several GPUs needs; install NCCL with its header and "
      "build again, or run one rank, or set device: cpu");
}

}  // namespace

std::unique_ptr<Communicator> make_nccl_communicator(JobControl& /*job*/, Device& /*gpu*/,
                                                     std::chrono::milliseconds /*timeout*/,
                                                     RanksAre /*kind*/) {
  refuse();
}

std::string nccl_version() { refuse(); }

}  // namespace zrun
