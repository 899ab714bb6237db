#pragma once

#include <nccl.h>

#include <atomic>
#include <future>
#include <optional>
#include <thread>

#include "compute/cuda/native.h"
#include "core/error.h"
#include "core/shared_library.h"

namespace zrun::cuda {

struct Nccl {
  SharedLibrary library{"NCCL", "ncclGetVersion", {ZRUN_NCCL_FILE, "libnccl.so.2"}};
  decltype(&ncclGetVersion) get_version = ZRUN_FIND(library, ncclGetVersion);
  decltype(&ncclGetErrorString) get_error_string = ZRUN_FIND(library, ncclGetErrorString);
  decltype(&ncclGetLastError) get_last_error = ZRUN_FIND(library, ncclGetLastError);
  decltype(&ncclGetUniqueId) get_unique_id = ZRUN_FIND(library, ncclGetUniqueId);
  decltype(&ncclCommInitRankConfig) init = ZRUN_FIND(library, ncclCommInitRankConfig);
  decltype(&ncclCommGetAsyncError) get_state = ZRUN_FIND(library, ncclCommGetAsyncError);
  decltype(&ncclCommFinalize) finalize = ZRUN_FIND(library, ncclCommFinalize);
  decltype(&ncclCommDestroy) destroy = ZRUN_FIND(library, ncclCommDestroy);
  decltype(&ncclCommAbort) abort = ZRUN_FIND(library, ncclCommAbort);
  decltype(&ncclAllReduce) all_reduce = ZRUN_FIND(library, ncclAllReduce);
  decltype(&ncclReduceScatter) reduce_scatter = ZRUN_FIND(library, ncclReduceScatter);
  decltype(&ncclAllGather) all_gather = ZRUN_FIND(library, ncclAllGather);
  decltype(&ncclSend) send = ZRUN_FIND(library, ncclSend);
  decltype(&ncclRecv) receive = ZRUN_FIND(library, ncclRecv);
  decltype(&ncclGroupStart) group_start = ZRUN_FIND(library, ncclGroupStart);
  decltype(&ncclGroupEnd) group_end = ZRUN_FIND(library, ncclGroupEnd);
};

inline const Nccl& nccl() {
  static const Nccl functions;
  return functions;
}

inline bool is_error(ncclResult_t result) { return result != ncclSuccess && result != ncclInProgress; }

// What NCCL reports when a connection breaks, as it does when a rank dies.
class ConnectionError : public SystemError {
 public:
  using SystemError::SystemError;
};

inline void check(ncclResult_t result, const char* action) {
  if (!is_error(result)) return;
  const char* detail = nccl().get_last_error(nullptr);
  const std::string message =
      fmt::format("NCCL's {} failed: {}{}; run again with NCCL_DEBUG=INFO to see what led to it", action,
                  nccl().get_error_string(result),
                  detail != nullptr && *detail != '\0' ? fmt::format(" (its last message: {})", detail) : "");
  if (result == ncclRemoteError || result == ncclSystemError) throw ConnectionError("{}", message);
  throw SystemError("{}", message);
}

// An NCCL communicator. It allows one call at a time, and none after end(). Threads that are stuck in a call
// share ownership of it, so that they can be abandoned.
class NcclHandle : public std::enable_shared_from_this<NcclHandle> {
 public:
  // A call may outlive its caller, so it must own everything that it uses.
  using Call = std::function<ncclResult_t(ncclComm_t&)>;

  explicit NcclHandle(int gpu) : gpu_(gpu) {}

  ncclResult_t call(const Call& call) {
    const std::scoped_lock lock(mutex_);
    return is_ending_ ? ncclInvalidUsage : call(communicator_);
  }

  // Returns nothing if another thread is in a call, or if the communicator does not exist.
  std::optional<ncclResult_t> try_call(const Call& call) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || is_ending_ || communicator_ == nullptr) return std::nullopt;
    return call(communicator_);
  }

  // Use this for a call that blocks.
  std::future<ncclResult_t> call_on_own_thread(Call blocking_call) {
    ++blocked_calls_;
    return on_own_thread([this, blocking_call = std::move(blocking_call)] {
      const ncclResult_t result = call(blocking_call);
      --blocked_calls_;
      return result;
    });
  }

  // Starts to destroy or abort the communicator, once. Both block even in non-blocking mode, so they run on
  // another thread. Returns nothing to wait for if that thread is behind a call that is stuck.
  std::optional<std::future<ncclResult_t>> end(ncclResult_t (*how)(ncclComm_t)) {
    if (is_ending_.exchange(true)) return std::nullopt;
    std::future<ncclResult_t> ended = on_own_thread([this, how] {
      const std::scoped_lock lock(mutex_);
      return communicator_ != nullptr ? how(communicator_) : ncclSuccess;
    });
    return blocked_calls_ == 0 ? std::optional(std::move(ended)) : std::nullopt;
  }

 private:
  std::future<ncclResult_t> on_own_thread(std::function<ncclResult_t()> work) {
    std::packaged_task<ncclResult_t()> task([self = shared_from_this(), work = std::move(work)] {
      const CurrentGpu current(self->gpu_);
      return work();
    });
    std::future<ncclResult_t> result = task.get_future();
    std::thread(std::move(task)).detach();
    return result;
  }

  int gpu_;
  std::mutex mutex_;
  ncclComm_t communicator_ = nullptr;
  std::atomic<bool> is_ending_ = false;
  std::atomic<int> blocked_calls_ = 0;
};

}  // namespace zrun::cuda
