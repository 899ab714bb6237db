#pragma once

#include <optional>

#include "comm/launcher.h"
#include "compute/cuda/gpu.h"
#include "core/text.h"
#include "runtime/config/config.h"
#include "runtime/session/hardware/kernel_check.h"
#include "sharding/traffic.h"

namespace zrun {

// Collective. This rank's GPU, or none if the job runs on CPUs. `wanted` is absent for "auto".
std::optional<int> choose_gpu(std::optional<DeviceKind> wanted, Communicator& job, const Notify& notify);

struct HardwareOptions {
  std::set<CollectiveCall> collectives;  // GPUs make each of these once, so that NCCL takes its memory now.
  std::optional<int> threads;
  std::chrono::milliseconds timeout{};
  // Optional. On a GPU, the fast kernels that it will use in `decoder_type` are checked first.
  const DecoderSpec* decoder = nullptr;
  DType decoder_type = DType::f32;
  bool tf32 = false;
  bool times_operations = false;
};

// What a rank computes on, and how its tensors reach the other ranks. Making one is collective.
class Hardware {
 public:
  Hardware(const HardwareOptions& options, std::optional<int> gpu, Communicator& job, const Notify& notify);

  Device& device() const { return *device_; }
  // Null unless they were asked for, and the device is a GPU.
  OperationTimes* operation_times() const { return gpu_options_.operation_times.get(); }
  // On a GPU, throws if cuBLASLt gets one of the model's matmuls wrong at its real size.
  void check_matmuls(const DecoderSpec& spec, const DecoderParameters& parameters,
                     const DecoderOptions& options) const;
  // FLOP/s, measured now on a part of the model's largest matrix product.
  double matmul_flops(const Config& config, const DecoderSpec& spec) const;
  Communicator& communicator() const { return gpu_ranks_ ? *gpu_ranks_ : require_cpu_collectives(job_); }

 private:
  void warm_up_collectives(const std::set<CollectiveCall>& calls) const;

  Communicator& job_;
  GpuOptions gpu_options_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Communicator> gpu_ranks_;
};

}  // namespace zrun
