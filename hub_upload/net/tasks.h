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

#include "core/error.h"
#include "core/numbers.h"

// Transfers are written as blocking code on plain threads. Every wait in them ends when a stop is requested.
namespace zrun::hub {

using Stop = std::stop_token;

class Cancelled : public Error {
 public:
  Cancelled() : Error(ExitStatus::try_again, "stopped") {}
};

void throw_if_stopped(const Stop& stop);
void sleep_for(double seconds, const Stop& stop);

// For this thread and those that it starts. A write to a closed connection, or past the limit on a file's
// size, then only fails, and cannot end a host program that leaves SIGPIPE and SIGXFSZ alone.
void keep_write_signals_away();

// Seconds on a clock that never jumps.
double now_s();

// Threads that end together. The first failure stops the others, and is the one that is thrown.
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

// Calls visit(index, stop) for each index below `count`, started in order, on at most `threads` threads.
void for_each_in_parallel(size_t count, size_t threads, const Stop& stop,
                          const std::function<void(size_t, const Stop&)>& visit);

// Bounds how many threads hold a pass, and their total weight. Lower ranks enter first, equal ones in turn.
class Gate {
 public:
  using Pass = std::shared_ptr<void>;

  explicit Gate(int places, int64_t most_weight = 0) : places_(places), most_weight_(most_weight) {}

  Pass enter(const Stop& stop, int64_t weight = 0, int64_t rank = 0);
  void set_places(int places);

  struct Load {
    int inside;
    bool has_queue;
  };
  Load load() const;

 private:
  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  int places_;
  int64_t most_weight_;
  int inside_ = 0;
  int64_t weight_inside_ = 0;
  int64_t tickets_ = 0;
  std::set<std::pair<int64_t, int64_t>> queue_;  // Rank and ticket.
};

}  // namespace zrun::hub
