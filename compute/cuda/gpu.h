#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "compute/device.h"
#include "compute/operation_times.h"
#include "core/text.h"

// The CUDA back end, without a vendor type. A build without CUDA has these functions too, and finds no GPU.
namespace zrun {

struct GpuInfo {
  std::string name;
  std::string uuid;
  int capability = 0;  // 90 for sm_90.
  int multiprocessors = 0;
  int64_t memory_bytes = 0;
};

struct GpuSurvey {
  std::vector<GpuInfo> gpus;  // By CUDA's index.
  std::string problem;        // Why they cannot be used, with the way out; empty if they can.
  bool has_hardware = false;  // True if there is a GPU, even one that `problem` makes unusable.
  // As 13000 for 13.0; 0 for none.
  int driver_version = 0;
  int runtime_version = 0;

  bool usable() const { return problem.empty(); }
};

inline std::string format_cuda_version(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

// Claims no GPU and does not throw.
GpuSurvey survey_gpus();

struct GpuMemory {
  int64_t free_bytes = 0;
  int64_t total_bytes = 0;
};

// Creates a context on the GPU, which itself takes some memory.
GpuMemory gpu_memory(int index);

// Loads the library. Throws if it is missing.
std::string cublaslt_version();

constexpr bool has_flash_attention(DType type, int64_t head_size) {
  return type == DType::bf16 && head_size >= 32 && head_size <= 256 && head_size % 8 == 0;
}

// Each is replaced by a plain kernel if it is off.
struct FastKernels {
  bool matmul = true;     // cuBLASLt.
  bool attention = true;  // Flash attention.

  bool operator==(const FastKernels&) const = default;
};

struct GpuOptions {
  int index = 0;
  bool tf32 = false;  // Lets fp32 matmuls round their inputs to 10 bits of mantissa.
  FastKernels fast;
  std::chrono::milliseconds timeout = std::chrono::minutes(30);  // For any one wait of the host.
  Notify notify;                                    // Optional; reports fallbacks to slow kernels.
  std::shared_ptr<OperationTimes> operation_times;  // Optional.
};

// An upper bound on what a run's streams allocate for themselves: workspaces and staging buffers.
constexpr int64_t gpu_stream_bytes = 80 * mebi;

std::unique_ptr<Device> make_cuda_device(const GpuOptions& options = {});

// What adds an fp32 addend to a matmul's product. cuBLASLt's epilogue is faster, but the library does not
// promise to finish the product first, as op::Matmul does.
enum class AddendMode { epilogue, separate_kernel };

// It holds for the device's later matmuls. The default is the epilogue.
void set_addend_mode(Device& gpu, AddendMode mode);

}  // namespace zrun
