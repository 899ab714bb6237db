#include "core/progress_display.h"

#include <fmt/format.h>

#include "core/text.h"

namespace zrun {
namespace {

using namespace std::chrono_literals;

constexpr auto terminal_interval = 100ms;
constexpr auto log_interval = 30s;

std::string join_details(std::span<const std::string> details) {
  std::string text;
  for (const std::string& detail : details) text += "  " + detail;
  return text;
}

}  // namespace

std::string render_bar(const Progress& progress, int columns) {
  constexpr int64_t frame = 3;  // " []"
  constexpr int64_t narrowest = 8;
  constexpr int64_t widest = 30;
  const int64_t room = std::max(columns - 1, 0);
  std::span<const std::string> details = progress.details;
  const auto spare = [&] { return room - std::ssize(progress.label) - std::ssize(join_details(details)); };
  while (!details.empty() && spare() < 0) details = details.first(details.size() - 1);

  std::string line = progress.label;
  if (const int64_t width = std::min(spare() - frame, widest); width >= narrowest) {
    const auto filled =
        static_cast<int64_t>(std::clamp(progress.fraction, 0.0, 1.0) * static_cast<double>(width));
    line += " [" + std::string(filled, '#') + std::string(width - filled, '-') + "]";
  }
  return (line + join_details(details)).substr(0, room);
}

void ProgressDisplay::say(std::string_view message) { redraw(printable(message) + "\n"); }

void ProgressDisplay::show(const Progress& progress, bool milestone) {
  const int columns = console_.columns();
  const Clock::duration silence = Clock::now() - last_shown_;
  if (columns > 0) {
    bar_ = render_bar(progress, columns);
    if (bar_on_screen_ && silence < terminal_interval) return;
    redraw("");
  } else {
    if (!milestone && silence < log_interval) return;
    say(progress.label + join_details(progress.details));
  }
  last_shown_ = Clock::now();
}

void ProgressDisplay::clear() {
  bar_.clear();
  if (bar_on_screen_) redraw("");
}

// mpirun forwards whole lines only. So the bar ends in a line feed, and is erased by moving back up.
void ProgressDisplay::redraw(const std::string& message) {
  constexpr std::string_view erase_previous_line = "\x1b[A\r\x1b[K";
  console_.write(fmt::format("{}{}{}", bar_on_screen_ ? erase_previous_line : "", message,
                             bar_.empty() ? "" : bar_ + "\n"));
  bar_on_screen_ = !bar_.empty();
}

}  // namespace zrun
