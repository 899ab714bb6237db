#pragma once

#include "comm/communicator.h"
#include "compute/check/rates.h"
#include "compute/cuda/gpu.h"

// The checks and measurements of `zrun doctor`.
namespace zrun {

void describe_gpus(const GpuSurvey& survey, const PrintLine& print);

struct Examination {
  std::string reference_name;
  std::function<std::unique_ptr<Device>()> make_reference;
  check::Scale scale = check::Scale::gpu;  // Scale::tiny also checks only a few cases of each kernel.
  PrintLine print;                         // Only rank 0 calls it.

  // Collective. Checks every rank's kernels and the collectives, and measures rank 0's rates. Returns whether
  // all checks passed on all ranks.
  bool run(Device& device, std::optional<int> gpu, Communicator& communicator) const;
};

// Runs `work` as a job with a thread for each of the first `gpus` GPUs, joined by NCCL if it is installed.
// Throws the first failure.
void on_each_gpu(int gpus, const std::function<void(Device&, Communicator&)>& work);

}  // namespace zrun
