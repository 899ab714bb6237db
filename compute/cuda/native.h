#pragma once

#include <cuda_runtime_api.h>

#include <exception>

#include "compute/device.h"

struct CUctx_st;

// For code that calls NVIDIA's libraries on the CUDA back end's streams.
namespace zrun::cuda {

// Throws a SystemError: "CUDA failed to `action`: ...".
void check(cudaError_t status, const char* action);

// Makes a GPU the calling thread's current one, and afterwards gives the thread back the one that it had.
class [[nodiscard]] CurrentGpu {
 public:
  explicit CurrentGpu(int index);
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
  ~CurrentGpu();

 private:
  CUctx_st* previous_ = nullptr;
};

int gpu_index(const Device& device);

cudaStream_t native_stream(Stream& stream);

// From any thread. Every wait on any of the device's streams then throws the first such cause, even one whose
// work has ended: call this before cutting work short, and its half-written results are never read.
void fail_device(Device& device, const std::exception_ptr& cause);

}  // namespace zrun::cuda
