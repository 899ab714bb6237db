#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include "comm/job_failure.h"
#include "core/text.h"

namespace zrun {

struct WatchOptions {
  // Remarks on joining.
  Notify notify;
  // Called once, on the one rank that is to report a JobFailure, by any thread. It comes at once, because a
  // launcher may be about to kill this rank.
  std::function<void(const Error&)> report;
  // For a program, never a library: a JobFailure ends the process, whatever its threads are stuck in.
  bool may_exit = false;
};

// Keeps the first JobFailure of this rank, and acts on it as the options say. For any thread.
class Alarm {
 public:
  Alarm(int rank, WatchOptions options) : rank_(rank), options_(std::move(options)) {}

  const WatchOptions& options() const { return options_; }
  void raise(const JobFailure& failure);
  std::exception_ptr failure() const;
  // Ends the process if it has been raised, and the options allow that.
  void exit_if_raised() const;

 private:
  int rank_;
  WatchOptions options_;
  mutable std::mutex raising_;        // Held until the process may end.
  std::atomic<int> exit_status_ = 0;  // Set after failure_.
  std::exception_ptr failure_;
};

}  // namespace zrun
