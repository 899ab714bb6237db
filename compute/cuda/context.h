#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>

#include "compute/cuda/gpu.h"
#include "compute/cuda/native.h"

namespace zrun::cuda {

using OwnedStream = std::unique_ptr<CUstream_st, cudaError_t (*)(cudaStream_t)>;
using OwnedEvent = std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)>;

// What a device shares with its streams and its memory, any of which may be destroyed last.
class Context : public std::enable_shared_from_this<Context> {
 public:
  explicit Context(GpuOptions options);

  const GpuOptions& options() const { return options_; }
  const GpuInfo& info() const { return info_; }
  CurrentGpu make_current() const { return CurrentGpu(options_.index); }
  AddendMode addend_mode() const { return addend_mode_; }
  void set_addend_mode(AddendMode mode) { addend_mode_ = mode; }

  DeviceMemory allocate(int64_t bytes);
  DeviceMemory allocate_pinned(int64_t bytes);
  OwnedStream make_stream(bool urgent) const;
  OwnedEvent make_event(unsigned flags = cudaEventDisableTiming) const;

  // Copies from the host run here, ahead of the streams that need them.
  cudaStream_t copy_stream() const { return copy_stream_.get(); }

  // These poll, because CUDA's own waits can neither time out nor learn of a failure elsewhere.
  void await(cudaStream_t stream);
  void await(cudaEvent_t event);

  // From any thread. The first cause is kept.
  void fail(const std::exception_ptr& cause);
  std::exception_ptr failure() const;

 private:
  void poll(const std::function<cudaError_t()>& query);
  DeviceMemory own(void* memory, cudaError_t (*release)(void*));

  GpuOptions options_;
  GpuInfo info_;
  OwnedStream copy_stream_;
  std::atomic<AddendMode> addend_mode_ = AddendMode::epilogue;
  mutable std::mutex mutex_;  // Guards failure_.
  std::exception_ptr failure_;
};

GpuInfo describe_gpu(int index);

}  // namespace zrun::cuda
