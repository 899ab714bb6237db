#pragma once

#include <chrono>
#include <deque>
#include <mutex>
#include <optional>

#include "compute/cuda/native.h"

namespace zrun::cuda {

inline void check_deadline(std::chrono::steady_clock::time_point start, std::chrono::milliseconds limit,
                           const char* action) {
  if (std::chrono::steady_clock::now() - start <= limit) return;
  throw SystemError(
      "NCCL's {} did not end within {:g} s; if another rank is only slow, raise ddp_timeout (in seconds), "
      "and otherwise run again with NCCL_DEBUG=INFO to see where it is stuck",
      action, std::chrono::duration<double>(limit).count());
}

// The unfinished collectives of a stream, each between two events. One thread adds them while another
// inspects them.
class PendingCollectives {
 public:
  template <class Issue>
  void add(const char* name, cudaStream_t stream, const Issue& issue) {
    Entry entry{name, record(stream)};
    issue();
    entry.ended = record(stream);
    const std::scoped_lock lock(mutex_);
    entries_.push_back(std::move(entry));
  }

  // Returns the name of the oldest unfinished collective, or null. Its timeout starts when the stream is
  // first seen to reach it, so that long work ahead of it does not count.
  const char* inspect(std::chrono::milliseconds timeout) {
    while (Entry* entry = oldest()) {
      if (!is_reached(entry->ended)) {
        if (!entry->start && is_reached(entry->may_start)) entry->start = std::chrono::steady_clock::now();
        if (entry->start) check_deadline(*entry->start, timeout, entry->name);
        return entry->name;
      }
      const std::scoped_lock lock(mutex_);
      spare_.push_back(std::move(entry->may_start));
      spare_.push_back(std::move(entry->ended));
      entries_.pop_front();
    }
    return nullptr;
  }

 private:
  using CudaEventHandle =
      std::unique_ptr<CUevent_st, decltype([](cudaEvent_t event) { cudaEventDestroy(event); })>;

  struct Entry {
    const char* name;
    CudaEventHandle may_start;
    CudaEventHandle ended;
    std::optional<std::chrono::steady_clock::time_point> start;
  };

  static bool is_reached(const CudaEventHandle& event_handle) {
    const cudaError_t status = cudaEventQuery(event_handle.get());
    if (status == cudaErrorNotReady) {
      cudaGetLastError();  // Clear it, or this thread's next launch would report it.
      return false;
    }
    check(status, "run the work up to a collective's end");
    return true;
  }

  // Calls CUDA without the lock: a stream whose queue is full makes the caller wait.
  CudaEventHandle record(cudaStream_t stream) {
    CudaEventHandle event_handle;
    if (const std::scoped_lock lock(mutex_); !spare_.empty()) {
      event_handle = std::move(spare_.back());
      spare_.pop_back();
    }
    if (!event_handle) {
      cudaEvent_t event = nullptr;
      check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
      event_handle.reset(event);
    }
    check(cudaEventRecord(event_handle.get(), stream), "record an event");
    return event_handle;
  }

  Entry* oldest() {
    const std::scoped_lock lock(mutex_);
    return entries_.empty() ? nullptr : &entries_.front();
  }

  std::mutex mutex_;
  std::deque<Entry> entries_;  // A deque, so that adding an entry moves no other.
  std::vector<CudaEventHandle> spare_;
};

}  // namespace zrun::cuda
