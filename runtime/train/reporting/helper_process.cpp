#include "runtime/train/reporting/helper_process.h"

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstring>

#include "core/error.h"
#include "core/text.h"

namespace zrun {
namespace {

// Returns 0 or an errno.
int spawn_in_own_group(pid_t& pid, char* const* arguments, char* const* variables, int input) {
  posix_spawn_file_actions_t files;
  ::posix_spawn_file_actions_init(&files);
  ::posix_spawn_file_actions_adddup2(&files, input, STDIN_FILENO);
  ::posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  ::posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);
  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  const int error = ::posix_spawnp(&pid, arguments[0], &files, &attributes, arguments, variables);
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&files);
  return error;
}

}  // namespace

HelperProcess::HelperProcess(std::vector<std::string> command, std::string variable) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw SystemError("cannot make a socket: {}", std::strerror(errno));
  }
  socket_ = Descriptor(ends[0]);
  const Descriptor childs_end(ends[1]);

  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(), [](std::string& word) { return word.data(); });
  std::vector<char*> variables{variable.data()};
  for (char** inherited = environ; *inherited != nullptr; ++inherited) variables.push_back(*inherited);
  variables.push_back(nullptr);
  if (const int error = spawn_in_own_group(pid_, arguments.data(), variables.data(), childs_end.get())) {
    throw SystemError("cannot start {}: {}", in_quotes(command.front()), std::strerror(error));
  }
}

bool HelperProcess::flush() {
  while (!unsent_.empty()) {
    const ssize_t sent = ::send(socket_.get(), unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent <= 0) return false;
    unsent_.erase(0, sent);
  }
  return true;
}

std::optional<std::string> HelperProcess::read_line() {
  while (unread_.find('\n') == std::string::npos) {
    std::array<char, 4096> block{};
    const ssize_t received = ::recv(socket_.get(), block.data(), block.size(), MSG_DONTWAIT);
    if (received <= 0) {
      has_ended_ = received == 0 || (errno != EAGAIN && errno != EINTR);
      return std::nullopt;
    }
    unread_.append(block.data(), received);
  }
  std::string line = unread_.substr(0, unread_.find('\n'));
  unread_.erase(0, line.size() + 1);
  return line;
}

void HelperProcess::kill() {
  if (pid_ == 0) return;
  // The id cannot have been reused, because the child has not been waited for yet.
  ::kill(-pid_, SIGKILL);
  ::waitpid(std::exchange(pid_, 0), nullptr, 0);
}

}  // namespace zrun
