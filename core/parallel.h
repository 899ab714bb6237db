#pragma once

#include <functional>
#include <stop_token>

#include "core/error.h"

namespace zrun {

// Work has ended early because a stop was requested.
class Cancelled : public Error {
 public:
  Cancelled() : Error(ExitStatus::try_again, "stopped") {}
};

inline void throw_if_stopped(const std::stop_token& stop) {
  if (stop.stop_requested()) throw Cancelled();
}

// Calls body(index, thread) for each index below `count`, starting them in order, on up to `threads` threads.
// Thread 0 is the caller's. Once a call has thrown, no more are started. The error of the lowest index is
// rethrown, so that the error does not depend on timing.
void parallel_for(size_t count, size_t threads, const std::function<void(size_t index, size_t thread)>& body);

// The same for work that can be interrupted. The token that `body` receives is stopped by `stop` or by the
// first error in time. That error is rethrown, because later ones may only be the result of the stop.
void parallel_for(size_t count, size_t threads, const std::stop_token& stop,
                  const std::function<void(size_t index, const std::stop_token& stop)>& body);

}  // namespace zrun
