#include "runtime/train/publishing/loss_curve.h"

#include <cmath>
#include <limits>

#include "core/text.h"

namespace zrun {
namespace {

constexpr double width = 720;
constexpr double height = 380;
constexpr double left = 64;
constexpr double right = width - 36;
constexpr double top = 40;
constexpr double bottom = height - 48;
constexpr int64_t most_points = 400;
constexpr size_t most_dots = 40;
constexpr std::string_view training_colour = "#1f6fb5";
constexpr std::string_view evaluation_colour = "#d9661f";
constexpr double not_finite = std::numeric_limits<double>::quiet_NaN();

bool is_finite(const LossPoint& point) { return std::isfinite(point.loss); }

// Downsamples a series by averaging consecutive entries. A group without a finite entry becomes a gap.
LossSeries thin(const LossSeries& series) {
  LossSeries means;
  const int64_t group = std::max<int64_t>(ceil_div(std::ssize(series), most_points), 1);
  for_each_chunk({0, std::ssize(series)}, group, [&](Range entries) {
    LossPoint sum;
    double count = 0;
    for (const LossPoint& point : std::span(series).subspan(entries.begin, entries.size())) {
      if (!is_finite(point)) continue;
      sum = {sum.step + point.step, sum.loss + point.loss};
      ++count;
    }
    means.push_back(count > 0 ? LossPoint{sum.step / count, sum.loss / count}
                              : LossPoint{series[entries.begin].step, not_finite});
  });
  return means;
}

// Ticks are whole multiples of 1, 2 or 5 times a power of ten.
struct Axis {
  double low;
  double high;
  double tick = 0;

  Axis(double least, double most, double finest_tick) : low(least), high(most) {
    const double rough = std::max((high - low) / 7, finest_tick);
    const double power = std::pow(10, std::floor(std::log10(rough)));
    for (const double factor : {10, 5, 2, 1}) {
      if (factor * power >= rough) tick = factor * power;
    }
  }

  void widen_to_ticks() {
    low = std::floor(low / tick) * tick;
    high = std::max(std::ceil(high / tick) * tick, low + tick);
  }

  std::vector<double> ticks() const {
    std::vector<double> values;
    for (auto index = std::llround(std::ceil(low / tick - 1e-6));
         static_cast<double>(index) <= high / tick + 1e-6; ++index) {
      values.push_back(static_cast<double>(index) * tick);
    }
    return values;
  }

  double place(double value, double from, double to) const {
    return from + (value - low) / (high - low) * (to - from);
  }
};

std::string label(double x, double y, std::string_view anchor, std::string_view text) {
  return fmt::format("<text x=\"{:.1f}\" y=\"{:.1f}\" text-anchor=\"{}\" fill=\"#333\">{}</text>\n", x, y,
                     anchor, text);
}

std::string stroke(std::string_view path, std::string_view colour, double thickness) {
  return fmt::format(
      "<path d=\"{}\" fill=\"none\" stroke=\"{}\" stroke-width=\"{}\" stroke-linejoin=\"round\"/>\n", path,
      colour, thickness);
}

std::string draw_grid(const Axis& steps, const Axis& losses) {
  std::string lines;
  std::string labels = label((left + right) / 2, height - 10, "middle", "step");
  for (const double loss : losses.ticks()) {
    const double y = losses.place(loss, bottom, top);
    lines += fmt::format("M{} {:.1f}H{}", left, y, right);
    labels += label(left - 8, y + 4, "end", fmt::format("{:.6g}", loss));
  }
  for (const double step : steps.ticks()) {
    const double x = steps.place(step, left, right);
    lines += fmt::format("M{:.1f} {}V{}", x, top, bottom);
    labels += label(x, bottom + 18, "middle", format_count(std::llround(step)));
  }
  return stroke(lines, "#e2e2e2", 1) + labels;
}

std::string draw_series(const LossSeries& series, const Axis& steps, const Axis& losses,
                        std::string_view colour) {
  std::string path;
  std::string dots;
  for (size_t index = 0; index < series.size(); ++index) {
    if (!is_finite(series[index])) continue;
    const double x = steps.place(series[index].step, left, right);
    const double y = losses.place(series[index].loss, bottom, top);
    const bool follows = index > 0 && is_finite(series[index - 1]);
    const bool leads = index + 1 < series.size() && is_finite(series[index + 1]);
    path += fmt::format("{}{:.1f} {:.1f}", follows ? 'L' : 'M', x, y);
    if (series.size() <= most_dots || (!follows && !leads)) {
      dots += fmt::format("<circle cx=\"{:.1f}\" cy=\"{:.1f}\" r=\"2.5\" fill=\"{}\"/>\n", x, y, colour);
    }
  }
  return stroke(path, colour, 1.6) + dots;
}

std::string opening_tags() {
  return fmt::format(
      "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{0}\" height=\"{1}\" viewBox=\"0 0 {0} {1}\" "
      "font-family=\"sans-serif\" font-size=\"13\">\n<rect width=\"{0}\" height=\"{1}\" fill=\"#fff\"/>\n",
      width, height);
}

}  // namespace

LossSeries read_losses(const Json& history, std::string_view key) {
  LossSeries series;
  for (const Json& entry : history) {
    const auto step = entry.find("step");
    const auto loss = entry.find(key);
    if (step == entry.end() || !step->is_number_integer() || loss == entry.end()) continue;
    // Losses are computed as floats, and a larger number could overflow the axis.
    const bool fits = loss->is_number() && std::abs(loss->get<double>()) <= std::numeric_limits<float>::max();
    series.push_back({step->get<double>(), fits ? loss->get<double>() : not_finite});
  }
  return series;
}

bool is_loss_curve(std::string_view picture) { return picture.starts_with(opening_tags()); }

std::string draw_loss_curve(const LossSeries& training, const LossSeries& evaluation) {
  struct Curve {
    std::string_view name;
    std::string_view colour;
    LossSeries points;
  };
  std::vector<Curve> curves{{"training loss", training_colour, thin(training)},
                            {"evaluation loss", evaluation_colour, thin(evaluation)}};
  std::erase_if(curves, [](const Curve& curve) { return std::ranges::none_of(curve.points, is_finite); });
  if (curves.empty()) return "";

  double last_step = std::max(training.empty() ? 1 : training.back().step, 1.0);
  double least = std::numeric_limits<double>::infinity();
  double most = -least;
  for (const Curve& curve : curves) {
    for (const LossPoint& point : curve.points) {
      last_step = std::max(last_step, point.step);
      least = std::fmin(least, point.loss);
      most = std::fmax(most, point.loss);
    }
  }
  const Axis steps(0, last_step, 1);
  Axis losses(least, most, std::max(std::abs(most), 1e-6) * 1e-4);
  losses.widen_to_ticks();

  // The white background keeps the picture readable on a dark page.
  std::string svg = opening_tags();
  svg += draw_grid(steps, losses);
  double legend_x = left;
  for (const Curve& curve : curves) {
    svg += draw_series(curve.points, steps, losses, curve.colour);
    svg += stroke(fmt::format("M{} 20h22", legend_x), curve.colour, 3);
    svg += label(legend_x + 28, 24, "start", curve.name);
    legend_x += 140;
  }
  return svg + "</svg>\n";
}

}  // namespace zrun
