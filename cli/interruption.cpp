#include "cli/interruption.h"

#include <poll.h>
#include <unistd.h>

#include <chrono>

namespace zrun {
namespace {

// The destructor wakes the watcher with this signal. It is ignored by default, so blocking it changes
// nothing.
constexpr int wake_signal = SIGURG;

}  // namespace

bool is_ignored(int signal) {
  struct sigaction action{};
  return ::sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

Interruption::Interruption(std::string interrupt_message) : interrupt_message_(std::move(interrupt_message)) {
  sigemptyset(&signals_);
  sigaddset(&signals_, wake_signal);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    if (!is_ignored(signal)) sigaddset(&signals_, signal);
  }
  pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
  watcher_ = std::thread([this] { watch(); });
}

Interruption::~Interruption() {
  finished_ = true;
  pthread_kill(watcher_.native_handle(), wake_signal);
  watcher_.join();
}

void Interruption::watch() {
  using namespace std::chrono_literals;
  int signal = wake_signal;
  while (signal == wake_signal && !finished_) sigwait(&signals_, &signal);
  if (signal == wake_signal) return;
  signal_ = signal;
  stop_source_.request_stop();
  for (auto waited = 0ms; waited < 500ms; waited += 10ms) {
    if (finished_) return;
    std::this_thread::sleep_for(10ms);
  }
  // The program may be blocked on standard error itself.
  pollfd errors{.fd = STDERR_FILENO, .events = POLLOUT};
  if (::poll(&errors, 1, 0) == 1) {
    std::ignore = ::write(STDERR_FILENO, interrupt_message_.data(), interrupt_message_.size());
  }
  ::_exit(exit_status(signal));
}

}  // namespace zrun
