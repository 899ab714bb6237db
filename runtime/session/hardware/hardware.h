#pragma once

#include <optional>

#include "comm/launcher.h"
#include "compute/cuda/gpu.h"
#include "core/text.h"
#include "runtime/session/hardware/kernel_check.h"
#include "sharding/traffic.h"

namespace zrun {

// Collective. This rank's GPU, or none if the job runs on CPUs. `wanted` is absent for "auto".
std::optional<int> choose_gpu(std::optional<DeviceKind> wanted, JobControl& job, const Notify& notify);

struct HardwareOptions {
  std::set<CollectiveCall> collectives;  // Each is called once, so that NCCL allocates now.
  Hosts hosts;
  std::optional<int> threads;
  std::chrono::milliseconds timeout{};
  // Optional. On a GPU, the fast kernels that it will use in `decoder_type` are checked first.
  const DecoderSpec* decoder = nullptr;
  DType decoder_type = DType::f32;
  bool decoder_samples = false;
  bool tf32 = false;
  bool times_operations = false;
};

// A rank's device and its collectives. The constructor is collective.
class Hardware {
 public:
  Hardware(const HardwareOptions& options, std::optional<int> gpu, JobControl& job, const Notify& notify);
  // For a device that the caller has made, and whose tensors `job` can move.
  Hardware(std::unique_ptr<Device> device, JobControl& job) : job_(job), device_(std::move(device)) {}

  JobControl& job() const { return job_; }
  Device& device() const { return *device_; }
  // Null unless `times_operations` was set and the device is a GPU.
  OperationTimes* operation_times() const { return gpu_options_.operation_times.get(); }
  // On a GPU, throws if cuBLASLt gets one of the model's matmuls wrong at its real size. If its epilogue
  // accumulates a weight gradient to other bits than a separate addition, the device stops using it for that.
  void check_matmuls(const DecoderSpec& spec, const DecoderParameters& parameters,
                     const DecoderOptions& options) const;
  // FLOP/s, measured now on a part of the model's largest matmul.
  double matmul_flops(const DecoderSpec& spec, const DecoderOptions& options) const;
  Communicator& communicator() const { return gpu_ranks_ ? *gpu_ranks_ : require_cpu_collectives(job_); }

  // Collective. Maps the memory that the ranks of a CPU job share. It serves one Session at a time.
  void map_shared_memory(int64_t bytes);
  const DeviceMemory& shared_memory() const { return shared_memory_; }

 private:
  void warm_up_collectives(const std::set<CollectiveCall>& calls, const Hosts& hosts) const;

  JobControl& job_;
  Notify notify_;
  GpuOptions gpu_options_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Communicator> gpu_ranks_;
  DeviceMemory shared_memory_;
};

}  // namespace zrun
