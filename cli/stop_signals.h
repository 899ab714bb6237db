#pragma once

#include <unistd.h>

#include <atomic>
#include <csignal>

#include "cli/interruption.h"
#include "runtime/train/trainer.h"

namespace zrun {

// Stops training on SIGTERM, SIGUSR1, SIGHUP or Ctrl-C. Further signals are ignored, because a scheduler and
// a launcher may each send one. Only a second Ctrl-C exits at once; with `prints_hint`, the first one says
// so.
inline StopRequest stop_on_signals(bool prints_hint) {
  static std::atomic<int> received = 0;
  static std::atomic<bool> was_interrupted = false;
  static const bool should_print = prints_hint;
  const auto listen = [] {
    struct sigaction action{};
    action.sa_handler = [](int signal) {
      int none = 0;
      received.compare_exchange_strong(none, signal);
      if (signal != SIGINT) return;
      if (was_interrupted.exchange(true)) ::_exit(Interruption::exit_status(signal));
      constexpr std::string_view hint = "\nsaving after this step; press Ctrl-C again to exit at once\n";
      const int saved_errno = errno;
      if (should_print) std::ignore = ::write(STDERR_FILENO, hint.data(), hint.size());
      errno = saved_errno;
    };
    action.sa_flags = SA_RESTART;
    for (const int signal : {SIGTERM, SIGUSR1, SIGHUP, SIGINT}) {
      if (!is_ignored(signal)) ::sigaction(signal, &action, nullptr);
    }
  };
  return {listen, [] { return received.load(); }};
}

}  // namespace zrun
