#include <unistd.h>

#include "compute/cuda/gpu.h"

namespace zrun {
namespace {

constexpr const char* absent =
    "this zrun was built without CUDA; on a machine with a GPU, './dev build' installs the toolkit and uses "
    "it";

}  // namespace

GpuSurvey survey_gpus() { return {.problem = absent, .has_hardware = ::access("/dev/nvidiactl", F_OK) == 0}; }

GpuMemory gpu_memory(int /*index*/) { throw InputError("{}", absent); }

std::string cublaslt_version() { throw InputError("{}", absent); }

std::unique_ptr<Device> make_cuda_device(const GpuOptions& /*options*/) { throw InputError("{}", absent); }

void set_addend_mode(Device& /*gpu*/, AddendMode /*mode*/) { throw InputError("{}", absent); }

}  // namespace zrun
