#pragma once

#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <future>
#include <list>
#include <memory>
#include <mutex>
#include <set>
#include <stop_token>

#include "core/numbers.h"
#include "core/parallel.h"

// Transfers are written as blocking code on plain threads. Every wait in them ends when a stop is requested.
namespace zrun::hub {

using Stop = std::stop_token;

void sleep_for(double seconds, const Stop& stop);

// Blocks SIGPIPE and SIGXFSZ in this thread and in those that it starts. A write to a closed connection, or
// past the file size limit, then returns an error and cannot kill the host program.
void block_write_signals();

// Seconds on a monotonic clock.
double now_s();

// A group of threads that are joined together. The first error stops the other threads, and is rethrown.
class TaskGroup {
 public:
  // Returns once `spawn` and all that it started have ended.
  static void run(const Stop& outer_stop, const std::function<void(TaskGroup&)>& spawn);

  // What `task` owns is released as soon as it ends.
  template <class Task>
  void start(Task task) {
    using namespace std::chrono_literals;
    tasks_.remove_if([](const auto& started) { return started.wait_for(0s) == std::future_status::ready; });
    tasks_.push_back(std::async(std::launch::async, [this, owned = std::move(task)]() mutable {
      Task running = std::move(owned);
      guard(std::ref(running));
    }));
  }

  Stop stop() const { return stop_source_.get_token(); }

 private:
  void guard(const std::function<void()>& work);

  std::stop_source stop_source_;
  std::mutex mutex_;
  std::exception_ptr first_failure_;
  std::list<std::future<void>> tasks_;
};

// Limits the number of permits that are held, and their total weight. Waiters with a lower `priority` value
// are served first, and equal ones in order of arrival.
class Semaphore {
 public:
  using Permit = std::shared_ptr<void>;

  explicit Semaphore(int permits, int64_t max_weight = 0) : permits_(permits), max_weight_(max_weight) {}

  Permit acquire(const Stop& stop, int64_t weight = 0, int64_t priority = 0);
  void set_permits(int permits);

  struct Load {
    int holders;
    bool has_queue;
  };
  Load load() const;

 private:
  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  int permits_;
  int64_t max_weight_;
  int holders_ = 0;
  int64_t held_weight_ = 0;
  int64_t tickets_ = 0;
  std::set<std::pair<int64_t, int64_t>> queue_;  // Priority and ticket.
};

}  // namespace zrun::hub
