#include "core/progress_display.h"

#include <fmt/format.h>

#include <utility>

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
  const auto spare = [&] { return room - display_width(progress.label) - std::ssize(join_details(details)); };
  while (!details.empty() && spare() < 0) details = details.first(details.size() - 1);

  std::string line = progress.label;
  if (const int64_t width = std::min(spare() - frame, widest); progress.has_bar && width >= narrowest) {
    const auto filled =
        static_cast<int64_t>(std::clamp(progress.fraction, 0.0, 1.0) * static_cast<double>(width));
    line += " [" + std::string(filled, '#') + std::string(width - filled, '-') + "]";
  }
  return shorten_to(line + join_details(details), room);
}

void ProgressDisplay::print_above(std::string_view line) { redraw(printable(line) + "\n"); }

void ProgressDisplay::show_share(std::string label, double fraction) {
  show({std::move(label), fraction, {fmt::format("{:.0f}%", 100 * fraction)}});
}

void ProgressDisplay::show_all(std::span<const Progress> lines, bool milestone) {
  const int columns = console_.columns();
  const Clock::duration silence = Clock::now() - last_shown_;
  if (columns > 0) {
    // What has scrolled off the top could not be erased.
    const auto room = static_cast<size_t>(std::max(console_.rows() - 1, 1));
    bars_.clear();
    for (const Progress& line : lines) {
      if (bars_.size() + 1 < room || &line == &lines.back()) bars_.push_back(render_bar(line, columns));
    }
    if (!widths_on_screen_.empty() && silence < terminal_interval) return;
    redraw("");
  } else {
    if (!milestone && silence < log_interval) return;
    for (const Progress& line : lines) print_above(line.label + join_details(line.details));
  }
  last_shown_ = Clock::now();
}

void ProgressDisplay::clear() {
  bars_.clear();
  if (!widths_on_screen_.empty()) redraw("");
}

// mpirun forwards whole lines only. So each bar ends in a line feed, and is erased by moving back up.
void ProgressDisplay::redraw(const std::string& message) {
  constexpr std::string_view erase_previous_line = "\x1b[A\r\x1b[K";
  const int columns = console_.columns();
  std::string text;
  for (const int64_t width : std::exchange(widths_on_screen_, {})) {
    // A terminal that was narrowed has wrapped the bar.
    const int64_t rows = columns > 0 && width > columns ? ceil_div(width, columns) : 1;
    for (int64_t row = 0; row < rows; ++row) text += erase_previous_line;
  }
  text += message;
  for (const std::string& bar : bars_) {
    text += bar + "\n";
    widths_on_screen_.push_back(display_width(bar));
  }
  console_.write(text);
}

}  // namespace zrun
