#pragma once

#include <chrono>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/text.h"

namespace zrun {

// Where progress goes. Only a program decides this; the library never opens a stream of its own.
struct Console {
  std::function<void(std::string_view)> write = [](std::string_view /*text*/) {};
  // The terminal's present width, or 0 if this is not a terminal.
  std::function<int()> columns = [] { return 0; };
  std::function<int()> rows = [] { return 24; };
};

struct Progress {
  std::string label;  // Printable, on one line.
  double fraction = 0;
  // ASCII, the most important first: a narrow terminal drops the last ones.
  std::vector<std::string> details;
  bool has_bar = true;
};

// One line of at most `columns` - 1 characters, so that it never wraps.
std::string render_bar(const Progress& progress, int columns);

// Bars that stay below the messages on a terminal, and plain lines anywhere else.
class ProgressDisplay {
 public:
  explicit ProgressDisplay(Console console) : console_(std::move(console)) {}

  int columns() const { return console_.columns(); }

  // Prints a line that stays on the screen, and redraws the bars below it.
  void print_above(std::string_view line);

  // Off a terminal this prints only if `milestone` is set or nothing was printed for some time.
  void show(const Progress& progress, bool milestone = false) { show_all({&progress, 1}, milestone); }

  // The same, with the percentage as its one detail.
  void show_share(std::string label, double fraction);

  // A line for each. A low terminal drops those before the last.
  void show_all(std::span<const Progress> lines, bool milestone = false);

  // Takes the bars off the screen.
  void clear();

 private:
  using Clock = std::chrono::steady_clock;
  void redraw(const std::string& message);

  Console console_;
  std::vector<std::string> bars_;
  std::vector<int64_t> widths_on_screen_;
  Clock::time_point last_shown_ = Clock::now();
};

}  // namespace zrun
