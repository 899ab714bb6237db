#include "core/parallel.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace zrun {

void parallel_for(size_t count, size_t threads, const std::function<void(size_t, size_t)>& body) {
  std::atomic<size_t> next = 0;
  std::mutex error_mutex;
  size_t error_index = count;
  std::exception_ptr error;
  const auto run = [&](size_t thread) {
    for (size_t index = next++; index < count; index = next++) {
      try {
        body(index, thread);
      } catch (...) {
        next = count;  // Every lower index has been started already.
        const std::scoped_lock lock(error_mutex);
        if (index > error_index) return;
        error_index = index;
        error = std::current_exception();
      }
    }
  };

  std::vector<std::jthread> workers;
  for (size_t thread = 1; thread < std::min(threads, count); ++thread) {
    try {
      workers.emplace_back(run, thread);
    } catch (const std::system_error&) {
      break;  // At the system's limit on threads, fewer threads do the same work.
    }
  }
  run(0);
  workers.clear();
  if (error) std::rethrow_exception(error);
}

void parallel_for(size_t count, size_t threads, const std::stop_token& stop,
                  const std::function<void(size_t, const std::stop_token&)>& body) {
  std::stop_source source;
  const std::stop_callback forward_stop(stop, [&] { source.request_stop(); });
  std::atomic<bool> has_failed = false;
  parallel_for(count, threads, [&](size_t index, size_t /*thread*/) {
    try {
      throw_if_stopped(source.get_token());
      body(index, source.get_token());
    } catch (...) {
      if (has_failed.exchange(true)) return;
      source.request_stop();
      throw;
    }
  });
}

}  // namespace zrun
