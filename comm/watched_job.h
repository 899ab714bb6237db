#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>

#include "comm/communicator.h"
#include "core/message.h"

namespace zrun {

struct WatchOptions {
  Notify notify;  // Receives messages about joining.
  // Prints a JobFailure. It is called once, on one rank, from any thread, and without waiting for the stack
  // to unwind, because the launcher may be about to kill this rank.
  std::function<void(const Error&)> report;
  // Lets a JobFailure end the process even if its threads are stuck. Only a program may set it, not a
  // library.
  bool may_exit = false;
};

// Keeps this rank's first JobFailure, and reports it or exits as the options say. Thread-safe.
class FailureLatch {
 public:
  FailureLatch(int rank, WatchOptions options) : rank_(rank), options_(std::move(options)) {}

  const WatchOptions& options() const { return options_; }
  void raise(const JobFailure& failure);
  std::exception_ptr failure() const { return exit_status_ != 0 ? failure_ : nullptr; }
  // Ends the process if a failure has been raised and the options allow an exit.
  void exit_if_raised() const;

 private:
  int rank_;
  WatchOptions options_;
  mutable std::mutex raising_;        // Held until the failure has been reported.
  std::atomic<int> exit_status_ = 0;  // Set after failure_.
  std::exception_ptr failure_;
};

// Adds failure detection to `job`. An exchange succeeds only if all ranks have made the same calls so far.
// `plane` must raise `latch` when it fails; it may be `job` itself, or null. Destroying the result is
// collective.
std::unique_ptr<JobControl> make_watched_job(std::shared_ptr<JobControl> job,
                                             std::shared_ptr<JobControl> plane,
                                             std::shared_ptr<FailureLatch> latch);

// Wraps `communicator` so that it reports each collective to its own record().
std::unique_ptr<Communicator> record_calls(std::unique_ptr<Communicator> communicator);

}  // namespace zrun
