#include "hub_upload/transfer_display.h"

namespace zrun::hub {
namespace {

constexpr double rate_window_s = 10;
constexpr double min_window_s = 0.5;

enum Field { phase, percent, bytes, rate, time_left, field_count };
constexpr std::array<int64_t, field_count> field_widths{10, 4, 21, 12, 13};
// The order in which fields are hidden in a narrow terminal.
constexpr std::array dropping_order{bytes, phase, time_left, rate};
constexpr int64_t gap = 2;
constexpr int64_t min_name_width = 18;

std::array<std::string, field_count> fields_of(const FileProgress& progress,
                                               std::optional<double> bytes_per_s) {
  constexpr double max_estimate_s = 100 * 3600;
  const int64_t left_bytes = progress.size_bytes - progress.done_bytes;
  const bool is_moving = bytes_per_s && left_bytes > 0 && progress.phase != waiting_phase;
  const double left_s = is_moving ? static_cast<double>(left_bytes) / std::max(*bytes_per_s, 1e-9) : 0;
  return {std::string(progress.phase),
          fmt::format("{}%", progress.done_bytes * 100 / std::max<int64_t>(progress.size_bytes, 1)),
          fmt::format("{}/{}", format_bytes(progress.done_bytes), format_bytes(progress.size_bytes)),
          is_moving ? format_bytes(static_cast<int64_t>(*bytes_per_s)) + "/s" : "",
          is_moving && left_s < max_estimate_s ? format_duration(left_s) + " left" : ""};
}

// The offset at which the name first differs from the most similar other name.
size_t distinguishing_offset(const std::string& name, const std::vector<std::string>& names) {
  size_t offset = 0;
  for (const std::string& other : names) {
    if (&other == &name) continue;
    offset = std::max<size_t>(offset, std::ranges::mismatch(name, other).in1 - name.begin());
  }
  return offset;
}

// Shard names differ in one digit in the middle, so that part must survive the shortening.
std::string shorten_around(const std::string& name, size_t offset, int64_t columns) {
  const auto lead = static_cast<size_t>(columns / 4);
  if (display_width(name) <= columns || offset <= lead + 2) return shorten_to(name, columns);
  return shorten_to(".." + name.substr(character_start(name, offset - lead)), columns);
}

struct Layout {
  int64_t name_width = 0;  // 0 for a log.
  std::array<bool, field_count> hidden{};

  Layout(int columns, int64_t longest_name) {
    if (columns == 0) return;
    int64_t room = columns - 1;
    for (const int64_t width : field_widths) room -= gap + width;
    for (const Field field : dropping_order) {
      if (room >= std::min(longest_name, min_name_width)) break;
      hidden[field] = true;
      room += gap + field_widths[field];
    }
    name_width = std::clamp<int64_t>(room, 1, longest_name);
  }

  Progress line(const std::string& name, size_t distinguishing, const FileProgress& progress,
                std::optional<double> bytes_per_s) const {
    Progress result{name, static_cast<double>(progress.done_bytes) /
                              static_cast<double>(std::max<int64_t>(progress.size_bytes, 1))};
    if (name_width > 0) {
      result.label = shorten_around(name, distinguishing, name_width);
      result.label.append(name_width - display_width(result.label), ' ');
    }
    const std::array fields = fields_of(progress, bytes_per_s);
    for (int field = 0; field < field_count; ++field) {
      if (hidden[field] || (name_width == 0 && fields[field].empty())) continue;
      const int64_t width = name_width == 0 ? 0 : field_widths[field];
      result.details.push_back(field == phase ? fmt::format("{:<{}}", fields[field], width)
                                              : fmt::format("{:>{}}", fields[field], width));
    }
    return result;
  }
};

}  // namespace

std::optional<double> TransferLines::RateMeter::update(const FileProgress& progress, double time_s) {
  if (std::exchange(phase_, progress.phase) != progress.phase) samples_.clear();
  samples_.emplace_back(time_s, progress.done_bytes - progress.kept_bytes);
  while (samples_.size() > 2 && time_s - samples_.front().first > rate_window_s) samples_.pop_front();
  const double window_s = time_s - samples_.front().first;
  if (window_s < min_window_s) return std::nullopt;
  return std::max(static_cast<double>(samples_.back().second - samples_.front().second) / window_s, 0.0);
}

std::vector<Progress> TransferLines::render(const TransferProgress& progress, int columns, double time_s) {
  const std::string total_name = fmt::format("total {}/{} files", progress.files_done, progress.files);
  // The column only grows, so that the lines stay steady as files come and go.
  longest_name_ = std::max(longest_name_, std::ssize(fmt::format("total {0}/{0} files", progress.files)));
  std::vector<std::string> names;
  for (const FileProgress& file : progress.active) {
    names.push_back(printable_line(file.path));
    longest_name_ = std::max(longest_name_, display_width(names.back()));
  }
  const Layout layout(columns, longest_name_);

  std::vector<Progress> lines;
  std::map<std::string, ShownFile> shown;
  for (size_t index = 0; index < names.size(); ++index) {
    const FileProgress& file = progress.active[index];
    ShownFile& state = shown[file.path] = std::move(shown_[file.path]);
    state.distinguishing_offset =
        std::max(state.distinguishing_offset, distinguishing_offset(names[index], names));
    lines.push_back(
        layout.line(names[index], state.distinguishing_offset, file, state.meter.update(file, time_s)));
  }
  shown_ = std::move(shown);
  const bool has_room = columns == 0 || std::ssize(total_name) <= layout.name_width;
  if (progress.files > 0) {
    lines.push_back(layout.line(has_room ? total_name : "total", 0, progress.total,
                                total_meter_.update(progress.total, time_s)));
  } else {
    lines.push_back({.label = std::string(progress.total.phase), .has_bar = false});
  }
  return lines;
}

Observer display_observer(Feedback& feedback) {
  ProgressDisplay& display = feedback.progress;
  return {
      .notify = feedback.notify,
      .progress = [&display, lines = std::make_shared<TransferLines>()](const TransferProgress& progress) {
        display.show_all(lines->render(progress, display.columns(), now_s()));
      }};
}

}  // namespace zrun::hub
