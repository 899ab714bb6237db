#include <cstdlib>

#include "compute/cuda/context.h"
#include "compute/cuda/native.h"

namespace zrun {
namespace {

constexpr int oldest_capability = 80;  // The first with bf16 tensor cores.

void list_gpus(GpuSurvey& survey) {
  cudaDriverGetVersion(&survey.driver_version);
  if (survey.driver_version == 0) throw SystemError("no NVIDIA driver is installed");
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  cudaGetLastError();
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (status == cudaErrorNoDevice || status == cudaErrorStubLibrary ||
      (status == cudaSuccess && count == 0)) {
    throw SystemError("the driver finds no GPU{}",
                      visible == nullptr ? "" : " among those that CUDA_VISIBLE_DEVICES names");
  }

  survey.has_hardware = true;
  if (status == cudaErrorInsufficientDriver) {
    throw SystemError(
        "the driver supports CUDA {}, and this zrun was built with {}; update the driver, or remove the "
        "build "
        "folder and build with an older toolkit, which ./dev picks by itself",
        format_cuda_version(survey.driver_version), format_cuda_version(survey.runtime_version));
  }
  if (status != cudaSuccess) {
    throw SystemError("CUDA cannot start: {} ({}); see whether nvidia-smi works", cudaGetErrorString(status),
                      cudaGetErrorName(status));
  }
  for (int index = 0; index < count; ++index) survey.gpus.push_back(cuda::describe_gpu(index));
  for (int index = 0; index < count; ++index) {
    const GpuInfo& gpu = survey.gpus[index];
    if (gpu.capability >= oldest_capability) continue;
    throw SystemError(
        "GPU {} ({}) is sm_{}, and zrun needs sm_{} or newer; name newer ones in CUDA_VISIBLE_DEVICES", index,
        gpu.name, gpu.capability, oldest_capability);
  }
}

}  // namespace

GpuSurvey survey_gpus() {
  GpuSurvey survey{.runtime_version = CUDART_VERSION};
  try {
    list_gpus(survey);
  } catch (const Error& error) {
    survey.problem = error.what();
  }
  return survey;
}

GpuMemory gpu_memory(int index) {
  size_t available = 0;
  size_t total = 0;
  const cuda::CurrentGpu current(index);
  cuda::check(cudaMemGetInfo(&available, &total), "measure free memory");
  return {static_cast<int64_t>(available), static_cast<int64_t>(total)};
}

}  // namespace zrun
