#include "comm/alarm.h"

#include <cstdio>
#include <cstdlib>
#include <thread>

namespace zrun {
namespace {

using namespace std::chrono_literals;

// For unwinding, after which the process ends without it.
constexpr auto longest_unwinding = 1s;
// A launcher that ends a job kills its ranks one after another. The last must not blame the first.
constexpr auto launchers_sweep = 30ms;
// When a rank ends, mpirun cuts short the moment that it grants the others, so none may outrun the reporter.
constexpr auto reporters_lead = 400ms;

}  // namespace

void Alarm::raise(const JobFailure& failure) {
  const std::scoped_lock lock(raising_);
  if (exit_status_ != 0) return;
  const int status = static_cast<int>(failure.status());
  // At once, for MPI to stand still: Open MPI ends a process that it finds with a broken TCP connection.
  failure_ = std::make_exception_ptr(failure);
  exit_status_ = status;
  // Before the report, which may get stuck too.
  if (options_.may_exit) {
    std::thread([status] {
      std::this_thread::sleep_for(longest_unwinding);
      std::_Exit(status);
    }).detach();
  }
  if (failure.reporter() == rank_ && options_.report) {
    std::this_thread::sleep_for(launchers_sweep);
    options_.report(failure);
  } else if (options_.may_exit && failure.reporter() != JobFailure::already_reported) {
    std::this_thread::sleep_for(reporters_lead);
  }
}

std::exception_ptr Alarm::failure() const { return exit_status_ != 0 ? failure_ : nullptr; }

void Alarm::exit_if_raised() const {
  const std::scoped_lock lock(raising_);
  if (!options_.may_exit || exit_status_ == 0) return;
  std::fflush(stdout);
  std::_Exit(exit_status_);
}

}  // namespace zrun
