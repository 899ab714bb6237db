// How zrun's library fails. It never exits, prints, or handles a signal: every failure is an exception.
#pragma once

#include <stdexcept>
#include <string>

namespace zrun {

// What zrun's own programs would exit with.
enum class ExitStatus {
  done = 0,
  failed = 1,      // The disk, the memory, a library or another rank.
  bad_input = 2,   // An argument, a file or a token is wrong.
  try_again = 75,  // Worth repeating as it is.
};

// The message names the object, the cause and the way out. Besides this, a call may throw std::bad_alloc,
// whatever a callback of the caller threw, and std::logic_error for a bug in zrun.
class Error : public std::runtime_error {
 public:
  Error(ExitStatus status, const std::string& message) : std::runtime_error(message), status_(status) {}
  ExitStatus status() const { return status_; }

 private:
  ExitStatus status_;
};

}  // namespace zrun
