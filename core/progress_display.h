#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace zrun {

// Where progress goes. Only a program decides this; the library never opens a stream of its own.
struct Console {
  std::function<void(std::string_view)> write = [](std::string_view /*text*/) {};
  // The terminal's present width, or 0 if this is not a terminal.
  std::function<int()> columns = [] { return 0; };
};

struct Progress {
  std::string label;
  double fraction = 0;
  // ASCII, the most important first: a narrow terminal drops the last ones.
  std::vector<std::string> details;
};

// One line of at most `columns` - 1 characters, so that it never wraps.
std::string render_bar(const Progress& progress, int columns);

// A bar that stays below the messages on a terminal, and plain lines anywhere else.
class ProgressDisplay {
 public:
  explicit ProgressDisplay(Console console) : console_(std::move(console)) {}

  void say(std::string_view message);

  // Off a terminal this prints only if `milestone` is set or nothing was printed for some time.
  void show(const Progress& progress, bool milestone = false);

  // Takes the bar off the screen.
  void clear();

 private:
  using Clock = std::chrono::steady_clock;
  void redraw(const std::string& message);

  Console console_;
  std::string bar_;
  bool bar_on_screen_ = false;
  Clock::time_point last_shown_ = Clock::now();
};

}  // namespace zrun
