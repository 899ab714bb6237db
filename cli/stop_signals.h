#pragma once

#include <unistd.h>

#include <atomic>
#include <csignal>

#include "cli/interruption.h"
#include "runtime/train/trainer.h"

namespace zrun {

// SIGTERM, SIGUSR1, SIGHUP and Ctrl-C. A second signal changes nothing, because a scheduler and a launcher
// may each send theirs. Only a second Ctrl-C ends the program at once, and the first says so if `speaks`.
inline StopRequest stop_on_signals(bool speaks) {
  static std::atomic<int> received = 0;
  static std::atomic<bool> was_interrupted = false;
  static const bool answers_ctrl_c = speaks;
  const auto listen = [] {
    struct sigaction action{};
    action.sa_handler = [](int signal) {
      int none = 0;
      received.compare_exchange_strong(none, signal);
      if (signal != SIGINT) return;
      if (was_interrupted.exchange(true)) ::_exit(Interruption::exit_status(signal));
      constexpr std::string_view answer = "\nsaving after this step; press Ctrl-C again to exit at once\n";
      const int interrupted_error = errno;
      if (answers_ctrl_c) std::ignore = ::write(STDERR_FILENO, answer.data(), answer.size());
      errno = interrupted_error;
    };
    action.sa_flags = SA_RESTART;
    for (const int signal : {SIGTERM, SIGUSR1, SIGHUP, SIGINT}) {
      if (!is_ignored(signal)) ::sigaction(signal, &action, nullptr);
    }
  };
  return {listen, [] { return received.load(); }};
}

}  // namespace zrun
