#pragma once

#include <atomic>
#include <csignal>
#include <stop_token>
#include <string>
#include <thread>

namespace zrun {

// As SIGHUP is under nohup. Such a signal stays ignored.
bool is_ignored(int signal);

// Turns SIGINT, SIGTERM and SIGHUP into a request to stop. If the program is still running half a second
// later, held up by a disk or a name server, this prints `last_words` and ends it. Make it before any other
// thread.
class Interruption {
 public:
  explicit Interruption(std::string last_words);
  ~Interruption();

  std::stop_token stop() const { return stop_source_.get_token(); }
  // 0 if there was none.
  int signal() const { return signal_; }

  static constexpr int exit_status(int signal) { return 128 + signal; }

 private:
  void watch();

  std::string last_words_;
  sigset_t signals_{};
  std::stop_source stop_source_;
  std::atomic<int> signal_ = 0;
  std::atomic<bool> finished_ = false;
  std::thread watcher_;
};

}  // namespace zrun
