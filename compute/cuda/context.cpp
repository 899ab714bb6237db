#include "compute/cuda/context.h"

#include <fmt/ranges.h>

#include <thread>

#include <cuda.h>
#include "core/shared_library.h"
#include "core/text.h"

namespace zrun::cuda {
namespace {

// The runtime cannot tell a thread that uses GPU 0 from one that uses none. Going back to GPU 0 through it
// would make every rank open that GPU, and take memory there. The driver can tell.
struct Driver {
  SharedLibrary library{"the NVIDIA driver", "cuCtxGetCurrent", {"libcuda.so.1"}};
  decltype(&cuCtxGetCurrent) get_context = ZRUN_FIND(library, cuCtxGetCurrent);
  decltype(&cuCtxSetCurrent) set_context = ZRUN_FIND(library, cuCtxSetCurrent);
};

const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report it again.
  const bool lacks_code =
      status == cudaErrorUnsupportedPtxVersion || status == cudaErrorNoKernelImageForDevice;
  throw SystemError("CUDA failed to {}: {} ({}); {}", action, cudaGetErrorString(status),
                    cudaGetErrorName(status),
                    lacks_code ? "update the driver, or build with this GPU in ZRUN_CUDA_ARCHITECTURES"
                               : "'zrun doctor' checks the GPU, its driver and the kernels");
}

CurrentGpu::CurrentGpu(int index) {
  if (driver().get_context(&previous_) != CUDA_SUCCESS) previous_ = nullptr;
  check(cudaSetDevice(index), "open the GPU");
}

CurrentGpu::~CurrentGpu() {
  if (previous_ != nullptr) driver().set_context(previous_);
}

GpuInfo describe_gpu(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "describe a GPU");
  return {
      .name = properties.name,
      .uuid = fmt::format("{:02x}", fmt::join(std::bit_cast<std::array<uint8_t, 16>>(properties.uuid), "")),
      .capability = (properties.major * 10) + properties.minor,
      .multiprocessors = properties.multiProcessorCount,
      .memory_bytes = static_cast<int64_t>(properties.totalGlobalMem)};
}

Context::Context(GpuOptions options)
    : options_(std::move(options)), info_(describe_gpu(options_.index)), copy_stream_(make_stream(true)) {}

// Freeing waits for the whole GPU, which after a failure may never be idle again.
DeviceMemory Context::own(void* memory, cudaError_t (*release)(void*)) {
  return {static_cast<std::byte*>(memory), [self = shared_from_this(), release](std::byte* data) {
            if (self->failure()) return;
            try {
              const CurrentGpu current = self->make_current();
              release(data);
            } catch (const Error&) {
              return;  // The process is ending, and CUDA has been unloaded.
            }
          }};
}

DeviceMemory Context::allocate(int64_t bytes) {
  const CurrentGpu current = make_current();
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, std::max<int64_t>(bytes, 1));
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    const GpuMemory now = gpu_memory(options_.index);
    throw OutOfMemory(
        fmt::format("out of memory on GPU {} ({}): a rank asked for {}, and {} of {} is free", options_.index,
                    info_.name, format_bytes(bytes), format_bytes(now.free_bytes),
                    format_bytes(now.total_bytes)),
        "lower micro_batch_size or sequence_len, set gradient_checkpointing: true, use a higher "
        "zero_stage on more GPUs, or end other programs on this GPU");
  }
  check(status, "allocate memory");
  return own(memory, cudaFree);
}

DeviceMemory Context::allocate_pinned(int64_t bytes) {
  const CurrentGpu current = make_current();
  void* memory = nullptr;
  const cudaError_t status = cudaMallocHost(&memory, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    throw OutOfMemory("out of memory on the host: a rank cannot pin " + format_bytes(bytes),
                      "offload less, or start fewer ranks on each host");
  }
  check(status, "pin host memory");
  return own(memory, cudaFreeHost);
}

OwnedStream Context::make_stream(bool urgent) const {
  const CurrentGpu current = make_current();
  int lowest = 0;
  int highest = 0;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "list stream priorities");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, urgent ? highest : lowest),
        "make a stream");
  return {stream, cudaStreamDestroy};
}

OwnedEvent Context::make_event(unsigned flags) const {
  const CurrentGpu current = make_current();
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "make an event");
  return {event, cudaEventDestroy};
}

void Context::await(cudaStream_t stream) {
  poll([stream] { return cudaStreamQuery(stream); });
}

void Context::await(cudaEvent_t event) {
  poll([event] { return cudaEventQuery(event); });
}

void Context::poll(const std::function<cudaError_t()>& query) {
  using namespace std::chrono_literals;
  using Clock = std::chrono::steady_clock;
  const CurrentGpu current = make_current();
  const Clock::time_point start = Clock::now();
  while (true) {
    const cudaError_t status = query();
    // Checked after the query, because aborted work also counts as finished.
    if (const std::exception_ptr cause = failure()) std::rethrow_exception(cause);
    if (status != cudaErrorNotReady) return check(status, "run a kernel or a copy");
    cudaGetLastError();
    const Clock::duration waited = Clock::now() - start;
    if (waited > options_.timeout) {
      fail(std::make_exception_ptr(
          SystemError("GPU {} has not finished its work in {}; if all ranks are alive and a step can take "
                      "that long, raise ddp_timeout",
                      options_.index, format_duration(std::chrono::duration<double>(waited).count()))));
    } else if (waited > 100us) {
      std::this_thread::sleep_for(std::min<Clock::duration>(waited / 32, 200us));
    }
  }
}

void Context::fail(const std::exception_ptr& cause) {
  const std::scoped_lock lock(mutex_);
  if (!failure_) failure_ = cause;
}

std::exception_ptr Context::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

}  // namespace zrun::cuda
