#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "core/descriptor.h"

namespace zrun {

// A child process that exchanges lines of text with this one over its standard input, which is a socket. No
// call waits for the child. Its output is discarded, and signals to this process's group do not reach it.
class HelperProcess {
 public:
  // Looks the program up in PATH, and throws if it cannot start. `variable` is NAME=VALUE, for its
  // environment. Unless it is killed, the child outlives this object, and reads the end of its input.
  HelperProcess(std::vector<std::string> command, std::string variable);

  void queue_line(const std::string& line) { unsent_ += line + "\n"; }
  // Sends what fits into the socket now, and returns whether that was all.
  bool flush();
  // The next line that has arrived.
  std::optional<std::string> read_line();
  // True once read_line has seen the end of the child's lines.
  bool has_ended() const { return has_ended_; }
  // Ends the child and its process group.
  void kill();

 private:
  Descriptor socket_;
  pid_t pid_ = 0;
  std::string unsent_;
  std::string unread_;
  bool has_ended_ = false;
};

}  // namespace zrun
