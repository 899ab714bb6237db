#pragma once

#include <optional>

#include "comm/communicator.h"
#include "core/text.h"
#include "model/spec.h"
#include "runtime/config/config.h"

namespace zrun {

// Collective. This rank's GPU, or none if the job runs on CPUs. `wanted` is absent for "auto".
std::optional<int> choose_gpu(std::optional<DeviceKind> wanted, Communicator& job, const Notify& notify);

// If a device was out of memory, the error's message without its advice. The words are all that tells,
// because only a message and a status travel between ranks.
std::optional<std::string> memory_shortage(const Error& error);

struct HardwareOptions {
  static HardwareOptions of(const Config& config, const DecoderSpec& spec);

  EngineOptions engine;
  std::optional<int> threads;
  std::chrono::milliseconds timeout{};
  // Optional. On a GPU, the fast kernels that it will use in `decoder_type` are checked first.
  const DecoderSpec* decoder = nullptr;
  DType decoder_type = DType::f32;
  bool tf32 = false;
};

// What a rank computes on, and how its tensors reach the other ranks. Making one is collective.
class Hardware {
 public:
  Hardware(const HardwareOptions& options, std::optional<int> gpu, Communicator& job, const Notify& notify);

  Device& device() const { return *device_; }
  // FLOP/s, measured now on a part of the model's largest matrix product.
  double matmul_flops(const Config& config, const DecoderSpec& spec) const;
  Communicator& communicator() const { return gpu_ranks_ ? *gpu_ranks_ : job_; }

 private:
  Communicator& job_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Communicator> gpu_ranks_;
};

}  // namespace zrun
