#pragma once

#include <chrono>
#include <exception>
#include <optional>
#include <string>
#include <vector>

#include "core/error.h"

namespace zrun {

class Communicator;
struct Call;

// An error that every rank knows of and throws, so that one rank can report it and none is left waiting.
class SharedError : public Error {
 public:
  using Error::Error;
  template <class... Args>
    requires(sizeof...(Args) > 0)
  SharedError(ExitStatus status, fmt::format_string<Args...> format, Args&&... args)
      : Error(status, fmt::format(format, std::forward<Args>(args)...)) {}
};

// The job cannot continue, because a rank is lost, has aborted, or has called different collectives. Every
// later collective throws the same error. After a SharedError, in contrast, the job is still usable.
class JobFailure : public Error {
 public:
  static constexpr int already_reported = -1;

  JobFailure(const Error& error, int reporter) : Error(error.status(), error.what()), reporter_(reporter) {}

  // The one rank that prints this error.
  int reporter() const { return reporter_; }

 private:
  int reporter_;
};

struct Timeouts {
  std::optional<std::chrono::milliseconds> peer;  // How long a rank may send no heartbeat (peer_timeout).
  std::chrono::milliseconds collective{};         // How long a collective may wait for a live rank.
};

// The ranks of a job, without tensors: they exchange small messages and learn of each other's failures.
class JobControl {
 public:
  virtual ~JobControl() = default;

  virtual int rank() const = 0;
  virtual int ranks() const = 0;

  // Collective. Returns every rank's message, in rank order. It blocks the host thread and uses no stream.
  virtual std::vector<std::string> exchange(const std::string& message) = 0;

  // Releases the other ranks after this one alone has failed. It may end the process.
  virtual void abort(int exit_status) = 0;

  // Null unless a rank is known to be lost or to have aborted. Any thread may call it, and it does not block.
  virtual std::exception_ptr failure() const { return nullptr; }

  virtual void set_timeouts(const Timeouts& /*timeouts*/) {}

  // If this rank is lost, the other ranks' error names this step.
  virtual void begin_step(int64_t /*step*/) {}

  // Communicators report each collective here, so that the job can detect ranks whose calls differ.
  virtual void record(const Call& /*call*/) {}

  // The job's collectives for CPU tensors. Null if the ranks are connected by the control plane alone.
  virtual Communicator* cpu_communicator() { return nullptr; }
};

}  // namespace zrun
