#pragma once

#include <atomic>
#include <csignal>
#include <stop_token>
#include <string>
#include <thread>

namespace zrun {

// A signal that is ignored at start-up, as SIGHUP is under nohup, must stay ignored.
bool is_ignored(int signal);

// Turns SIGINT, SIGTERM and SIGHUP into a stop request. If the program is still running half a second later,
// for example blocked on a disk or on DNS, this prints `interrupt_message` and exits. Create it before any
// thread.
class Interruption {
 public:
  explicit Interruption(std::string interrupt_message);
  ~Interruption();

  std::stop_token stop() const { return stop_source_.get_token(); }
  // The signal that was received, or 0.
  int signal() const { return signal_; }

  static constexpr int exit_status(int signal) { return 128 + signal; }

 private:
  void watch();

  std::string interrupt_message_;
  sigset_t signals_{};
  std::stop_source stop_source_;
  std::atomic<int> signal_ = 0;
  std::atomic<bool> finished_ = false;
  std::thread watcher_;
};

}  // namespace zrun
