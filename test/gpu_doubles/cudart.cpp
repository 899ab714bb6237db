// The double of the CUDA runtime. What a correct program can meet is an error code; a bug is a violation.
#include <cuda.h>

#include <algorithm>
#include <bitset>
#include <cstring>
#include <future>
#include <map>
#include <thread>
#include <utility>

#include "test/gpu_doubles/gpus.h"
#include "test/gpu_doubles/memory.h"
#include "test/gpu_doubles/observer.h"
#include "test/gpu_doubles/streams.h"
#include "test/gpu_doubles/threads.h"

namespace zrun::emulated {
namespace {

using Queue = std::shared_ptr<WorkQueue>;

struct Event {
  int gpu = 0;
  Mark mark;
  bool is_timed = false;
  std::shared_ptr<std::chrono::steady_clock::time_point> reached_at;
};

struct Runtime {
  std::map<cudaStream_t, Queue> streams;
  std::map<cudaEvent_t, Event> events;
  std::deque<char> handles;  // Only grows, so a destroyed handle never names a new object.
  uint64_t launches = 0;
  // A new value of EMULATED_FAULT restarts the count and mends the GPU, so that tests can share a process.
  std::string fault;
  int64_t launches_under_fault = 0;
  std::optional<int> failed_gpu;
  std::bitset<64> opened;
  std::array<char, 64> contexts{};  // Their addresses are the driver's handles, by ordinal.
};

thread_local int current_ordinal = 0;
// A thread that was left behind in NCCL keeps its GPU when the next test describes another machine.
thread_local std::optional<int> chosen_gpu;
thread_local bool has_context = false;
thread_local cudaError_t last_error = cudaSuccess;
thread_local bool in_host_function = false;

Runtime& runtime() {
  static auto* const state = new Runtime;  // Outlives the destructors of static devices.
  return *state;
}

void read_fault() {
  const std::string fault = setting("FAULT");
  if (std::exchange(runtime().fault, fault) == fault) return;
  runtime().launches_under_fault = 0;
  runtime().failed_gpu.reset();
}

cudaError_t health(int gpu) {
  if (runtime().failed_gpu) read_fault();
  return runtime().failed_gpu == gpu ? cudaErrorIllegalAddress : cudaSuccess;
}

// Runs the body of an API function, with the lock if it wants it.
template <class Body>
cudaError_t call(const Body& body) {
  if (in_host_function) violation("a host function called CUDA");
  Lock lock = lock_machine();
  cudaError_t status = driver_status();
  if (status == cudaSuccess) {
    if constexpr (std::is_invocable_v<Body>) {
      status = body();
    } else {
      status = body(lock);
    }
  }
  if (status != cudaSuccess && status != cudaErrorNotReady) last_error = status;
  return status;
}

template <class Handle>
Handle new_handle() {
  return reinterpret_cast<Handle>(&runtime().handles.emplace_back());
}

Queue queue_of(cudaStream_t stream) {
  if (stream == nullptr || stream == cudaStreamLegacy || stream == cudaStreamPerThread) {
    violation("the default stream was used");
  }
  const auto found = runtime().streams.find(stream);
  if (found == runtime().streams.end()) violation("a stream was destroyed or never created");
  return found->second;
}

Event& event_of(cudaEvent_t event) {
  const auto found = runtime().events.find(event);
  if (found == runtime().events.end()) violation("an event was destroyed or never created");
  return found->second;
}

// A failed GPU skips its work.
cudaError_t give(const Queue& queue, const char* name, std::function<bool()> advance, bool on_host = false) {
  const int gpu = queue->gpu;
  auto unless_failed = [gpu, work = std::move(advance)] { return health(gpu) != cudaSuccess || work(); };
  append(queue, {.name = name, .advance = std::move(unless_failed), .on_host = on_host});
  return health(gpu);
}

cudaError_t query(int gpu, const Mark& mark) {
  const bool reached = try_to_reach(mark);
  return reached || health(gpu) != cudaSuccess ? health(gpu) : cudaErrorNotReady;
}

cudaError_t allocate_for(int owner, void** pointer, size_t bytes) {
  if (const cudaError_t status = health(current_gpu()); status != cudaSuccess) return status;
  const bool fits = owner == pinned_host ||
                    (bytes <= gpu_memory_bytes() && allocated_bytes(owner) <= gpu_memory_bytes() - bytes);
  *pointer = fits && bytes > 0 ? allocate(bytes, owner) : nullptr;
  return *pointer != nullptr || bytes == 0 ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t free_when_idle(Lock& lock, void* pointer, bool pinned) {
  if (pointer == nullptr) return health(current_gpu());
  const Allocation* allocation = allocation_near(pointer);
  if (allocation == nullptr || allocation->first != pointer || allocation->freed ||
      (allocation->owner == pinned_host) != pinned) {
    violation(pinned ? "cudaFreeHost needs a live result of cudaMallocHost"
                     : "cudaFree needs a live result of cudaMalloc");
  }
  const int gpu = pinned ? current_gpu() : allocation->owner;
  for (const Mark& end : pending_ends(gpu)) reach(lock, end);
  release(*allocation);
  return health(gpu);
}

cudaMemcpyKind kind_of(Place from, Place to) {
  if (from == Place::device) return to == Place::device ? cudaMemcpyDeviceToDevice : cudaMemcpyDeviceToHost;
  return to == Place::device ? cudaMemcpyHostToDevice : cudaMemcpyHostToHost;
}

cudaError_t copy(Lock& lock, const Queue& queue, char* target, const char* source, size_t bytes,
                 cudaMemcpyKind kind) {
  if (bytes == 0) return health(queue->gpu);
  const Place from = place_of(source, bytes, queue->gpu);
  const Place to = place_of(target, bytes, queue->gpu);
  if (kind != cudaMemcpyDefault && kind != kind_of(from, to)) {
    violation("a copy's kind does not fit its pointers");
  }
  if (source < target + bytes && target < source + bytes) violation("a copy's source and target overlap");
  if (from == Place::pageable && to == Place::device) {
    return give(queue, "a staged copy", [target, staged = std::string(source, bytes)] {
      staged.copy(target, staged.size());
      return true;
    });
  }
  if (observer != nullptr && kind_of(from, to) == cudaMemcpyDeviceToDevice) observer->on_copy(bytes);
  give(queue, "a copy", [=] {
    std::memcpy(target, source, bytes);
    return true;
  });
  if (to == Place::pageable || kind_of(from, to) == cudaMemcpyHostToHost) reach(lock, end_of(queue));
  return health(queue->gpu);
}

// It gets a thread of its own, as in CUDA, so one that blocks holds up its stream alone. The short wait keeps
// the order of work repeatable for the others.
std::function<bool()> host_function(cudaHostFn_t function, void* data) {
  return [=, returned = std::shared_future<void>()]() mutable {
    const bool starts = !returned.valid();
    if (starts) {
      std::packaged_task<void()> task([=] {
        in_host_function = true;
        function(data);
      });
      returned = task.get_future();
      std::thread(std::move(task)).detach();
    }
    if (returned.wait_for(std::chrono::milliseconds(starts ? 10 : 0)) != std::future_status::ready) {
      return false;
    }
    returned.get();
    return true;
  };
}

}  // namespace

int current_gpu() {
  if (const WorkQueue* queue = running_queue()) return queue->gpu;
  if (chosen_gpu) return *chosen_gpu;
  if (!is_ordinal(current_ordinal)) violation("the thread's current GPU does not exist");
  return visible_gpus()[current_ordinal];
}

bool has_opened(int gpu) {
  const Lock lock = lock_machine();
  return runtime().opened[gpu];
}

void enqueue(cudaStream_t stream, const char* name, std::function<bool()> advance) {
  const Lock lock = lock_machine();
  const Queue queue = queue_of(stream);
  if (queue->gpu != current_gpu()) {
    violation(name + std::string(" was given to a stream of another GPU than the current one"));
  }
  give(queue, name, std::move(advance));
}

void require_device_memory(const void* first, size_t bytes, const char* what) {
  const Lock lock = lock_machine();
  const Allocation* allocation = allocation_near(first);
  if (allocation == nullptr || allocation->owner != current_gpu() || !allocation->holds(first, bytes)) {
    violation(what + std::string(" is not inside a live allocation of the current GPU"));
  }
}

void launch(Kernel kernel, cudaStream_t stream, std::span<const std::span<const std::byte>> arguments) {
  call([&] {
    if (const cudaError_t status = shape_status(kernel.shape); status != cudaSuccess) return status;
    const int gpu = current_gpu();
    for (const auto argument : arguments) require_no_foreign_pointer(argument, gpu);
    if (observer != nullptr) {
      return give(queue_of(stream), "a kernel", [work = observer->on_kernel(std::move(kernel))] {
        work();
        return true;
      });
    }
    read_fault();
    const bool fails = runtime().fault == "kernel:" + std::to_string(++runtime().launches_under_fault);
    enqueue(stream, "a kernel", [gpu, fails, number = runtime().launches++, bound = std::move(kernel)] {
      if (fails) {
        runtime().failed_gpu = gpu;
      } else {
        run(bound, number);
      }
      return true;
    });
    return health(gpu);
  });
}

}  // namespace zrun::emulated

using namespace zrun::emulated;

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming,
// readability-inconsistent-declaration-parameter-name)
extern "C" {

// Fake stacks make kernels three times slower, and Open MPI leaks. An abort cannot pass for an exit status.
const char* __asan_default_options() {
  return "detect_stack_use_after_return=0:detect_leaks=0:abort_on_error=1";
}
const char* __ubsan_default_options() { return "halt_on_error=1:print_stacktrace=1:abort_on_error=1"; }

const char* cudaGetErrorName(cudaError_t error) { return text_of(error).name; }
const char* cudaGetErrorString(cudaError_t error) { return text_of(error).meaning; }

cudaError_t cudaGetLastError() {
  call([] { return health(current_gpu()); });
  return std::exchange(last_error, cudaSuccess);
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = driver_version();
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  return call([&] {
    *count = static_cast<int>(visible_gpus().size());
    return cudaSuccess;
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return call([&] {
    if (!is_ordinal(device)) return cudaErrorInvalidDevice;
    *properties = properties_of(visible_gpus()[device]);
    return cudaSuccess;
  });
}

cudaError_t cudaSetDevice(int device) {
  return call([&] {
    const std::vector<int> gpus = visible_gpus();
    if (device < 0 || device >= std::ssize(gpus)) return cudaErrorInvalidDevice;
    current_ordinal = device;
    chosen_gpu = gpus[device];
    has_context = true;
    runtime().opened[current_gpu()] = true;
    return cudaSuccess;
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = has_context ? reinterpret_cast<CUcontext>(&runtime().contexts.at(current_ordinal)) : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (context == nullptr) violation("the double of the driver cannot unset a thread's context");
  current_ordinal = static_cast<int>(reinterpret_cast<char*>(context) - runtime().contexts.data());
  chosen_gpu.reset();
  has_context = true;
  return CUDA_SUCCESS;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  return call([&] {
    constexpr std::array types{cudaMemoryTypeUnregistered, cudaMemoryTypeHost, cudaMemoryTypeDevice};
    *attributes = {.type = types.at(static_cast<size_t>(place_of(pointer, 1, current_gpu())))};
    return cudaSuccess;
  });
}

cudaError_t cudaGetDevice(int* device) {
  return call([&] {
    *device = current_ordinal;
    return cudaSuccess;
  });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return call([&] {
    *total = gpu_memory_bytes();
    *free = *total - std::min(*total, allocated_bytes(current_gpu()));
    return health(current_gpu());
  });
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return call([&] { return allocate_for(current_gpu(), pointer, bytes); });
}

cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  return call([&] { return allocate_for(pinned_host, pointer, bytes); });
}

cudaError_t cudaFree(void* pointer) {
  return call([&](Lock& lock) { return free_when_idle(lock, pointer, false); });
}

cudaError_t cudaFreeHost(void* pointer) {
  return call([&](Lock& lock) { return free_when_idle(lock, pointer, true); });
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return call([&](Lock& lock) {
    return copy(lock, queue_of(stream), static_cast<char*>(target), static_cast<const char*>(source), bytes,
                kind);
  });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return call([&] {
    if (least != nullptr) *least = 0;
    if (greatest != nullptr) *greatest = -5;
    return cudaSuccess;
  });
}

// A priority promises no order, so it is ignored.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return call([&] {
    if (flags > cudaStreamNonBlocking) return cudaErrorInvalidValue;
    *stream = new_handle<cudaStream_t>();
    runtime().streams[*stream] = make_queue(current_gpu());
    return health(current_gpu());
  });
}

// Its work goes on.
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return call([&] {
    const int gpu = queue_of(stream)->gpu;
    runtime().streams.erase(stream);
    return health(gpu);
  });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return call([&] { return query(queue_of(stream)->gpu, end_of(queue_of(stream))); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return call([&](Lock& lock) {
    const Queue queue = queue_of(stream);
    reach(lock, end_of(queue));
    return health(queue->gpu);
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return call([&] {
    if (flags != cudaEventWaitDefault) return cudaErrorInvalidValue;
    append(queue_of(stream), {.awaited = event_of(event).mark});
    return health(queue_of(stream)->gpu);
  });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return call([&] { return give(queue_of(stream), "a host function", host_function(function, data), true); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return call([&] {
    if (flags > (cudaEventBlockingSync | cudaEventDisableTiming)) return cudaErrorInvalidValue;
    *event = new_handle<cudaEvent_t>();
    runtime().events[*event] = {.gpu = current_gpu(), .is_timed = (flags & cudaEventDisableTiming) == 0};
    return health(current_gpu());
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return call([&] {
    const int gpu = event_of(event).gpu;
    runtime().events.erase(event);
    return health(gpu);
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call([&] {
    const Queue queue = queue_of(stream);
    if (event_of(event).gpu != queue->gpu) violation("an event was recorded on a stream of another GPU");
    if (event_of(event).is_timed) {
      const auto time = std::make_shared<std::chrono::steady_clock::time_point>();
      event_of(event).reached_at = time;
      give(queue, "a timestamp", [time] {
        *time = std::chrono::steady_clock::now();
        return true;
      });
    }
    event_of(event).mark = end_of(queue);
    return health(queue->gpu);
  });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t begin, cudaEvent_t end) {
  return call([&] {
    const Event& first = event_of(begin);
    const Event& last = event_of(end);
    if (!first.reached_at || !last.reached_at) return cudaErrorInvalidResourceHandle;
    if (!first.mark.reached() || !last.mark.reached()) return cudaErrorNotReady;
    *milliseconds = std::chrono::duration<float, std::milli>(*last.reached_at - *first.reached_at).count();
    return cudaSuccess;
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return call([&] { return query(event_of(event).gpu, event_of(event).mark); });
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming,
// readability-inconsistent-declaration-parameter-name)
