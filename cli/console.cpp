#include "cli/console.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <memory>

#include "core/descriptor.h"
#include "core/error.h"

namespace zrun {
namespace {

Descriptor find_terminal() {
  const char* kind = std::getenv("TERM");
  if (kind != nullptr && std::string_view(kind) == "dumb") return Descriptor();
  if (::isatty(STDERR_FILENO) != 0) return Descriptor(::fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0));

  const std::filesystem::path parent = fmt::format("/proc/{}", ::getppid());
  std::error_code unreadable;
  const std::filesystem::path launcher = std::filesystem::read_symlink(parent / "exe", unreadable).filename();
  const std::string target = std::filesystem::read_symlink(parent / "fd/2", unreadable).string();
  const bool is_mpirun = launcher == "prte" || launcher == "prterun" || launcher == "orterun";
  if (!is_mpirun || !(target.starts_with("/dev/pts/") || target.starts_with("/dev/tty"))) return Descriptor();
  // Opened only to ask for its width; the text still goes through mpirun.
  return Descriptor(::open(target.c_str(), O_WRONLY | O_NOCTTY | O_NONBLOCK | O_CLOEXEC));
}

}  // namespace

Console standard_error_console() {
  const auto size = [terminal = std::make_shared<Descriptor>(find_terminal())] {
    constexpr winsize usual{.ws_row = 24, .ws_col = 80};
    winsize found{};
    if (::ioctl(terminal->get(), TIOCGWINSZ, &found) != 0) return winsize{};
    return winsize{.ws_row = found.ws_row > 0 ? found.ws_row : usual.ws_row,
                   .ws_col = found.ws_col > 0 ? found.ws_col : usual.ws_col};
  };
  return {.write = [](std::string_view text) { std::fwrite(text.data(), 1, text.size(), stderr); },
          .columns = [size] { return int{size().ws_col}; },
          .rows = [size] { return int{size().ws_row}; }};
}

// /dev/null is opened read-only, so that printing a result to a closed descriptor still fails.
void reserve_standard_descriptors() {
  for (const int number : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (::fcntl(number, F_GETFD) < 0) ::open("/dev/null", O_RDONLY);
  }
}

void print_result(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw SystemError("cannot write to standard output: {}", std::generic_category().message(errno));
  }
}

}  // namespace zrun
