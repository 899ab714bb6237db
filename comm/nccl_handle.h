#pragma once

#include <atomic>
#include <future>
#include <thread>

#include "comm/nccl_library.h"
#include "compute/cuda/native.h"

namespace zrun::cuda {

// An NCCL communicator, which allows one call at a time and none once its end has begun. Threads that are
// stuck in a call share it, so that they can be left behind.
class NcclHandle : public std::enable_shared_from_this<NcclHandle> {
 public:
  // It may outlive its caller, and so must own all that it uses.
  using Call = std::function<ncclResult_t(ncclComm_t&)>;

  explicit NcclHandle(int gpu) : gpu_(gpu) {}

  ncclResult_t call(const Call& call) {
    const std::scoped_lock lock(mutex_);
    return is_ending_ ? ncclInvalidUsage : call(communicator_);
  }

  // Nothing if another thread is in a call.
  std::optional<ncclResult_t> try_call(const Call& call) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || is_ending_) return std::nullopt;
    return call(communicator_);
  }

  // For a call that blocks.
  std::future<ncclResult_t> call_on_own_thread(Call blocking_call) {
    ++blocked_calls_;
    return on_own_thread([this, blocking_call = std::move(blocking_call)] {
      const ncclResult_t result = call(blocking_call);
      --blocked_calls_;
      return result;
    });
  }

  // Destroys or aborts it, once. Both block even in non-blocking mode, so this waits only for `limit`, and
  // not at all behind a call that is stuck.
  void end(ncclResult_t (*how)(ncclComm_t), std::chrono::milliseconds limit) {
    if (is_ending_.exchange(true)) return;
    const std::future<ncclResult_t> ended = on_own_thread([this, how] {
      const std::scoped_lock lock(mutex_);
      return communicator_ != nullptr ? how(communicator_) : ncclSuccess;
    });
    if (blocked_calls_ == 0) ended.wait_for(limit);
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
