#include "hub_upload/net/straggler_detector.h"

#include <cmath>

namespace zrun::hub {
namespace {

constexpr double smoothing_s = 0.25;
constexpr double lag_factor = 3;
constexpr double min_lag_s = 1;
constexpr double slow_start_round_trips = 12;

}  // namespace

void StragglerDetector::observe(int64_t moved_bytes, double time_s) {
  const double elapsed_s = time_s - observed_s_;
  if (elapsed_s <= 0) return;
  const double latest = static_cast<double>(moved_bytes - moved_bytes_) / elapsed_s;
  rate_ += (latest - rate_) * (1 - std::exp(-elapsed_s / smoothing_s));
  if (moved_bytes_ > 0) moving_for_s_ += elapsed_s;
  moved_bytes_ = moved_bytes;
  observed_s_ = time_s;
}

std::optional<double> StragglerDetector::present_rate() const {
  if (moving_for_s_ < 2 * smoothing_s || has_moved_all()) return std::nullopt;
  return rate_;
}

double StragglerDetector::average_rate(double time_s) const {
  return static_cast<double>(payload_bytes_) / std::max(time_s - started_s_, 1e-6);
}

bool StragglerDetector::should_be_replaced(double typical_rate, double round_trip_s) {
  if (moved_bytes_ == 0 || rate_ * lag_factor >= typical_rate) {
    lagging_since_s_.reset();
    return false;
  }
  if (!lagging_since_s_) lagging_since_s_ = observed_s_;
  const auto left_bytes = static_cast<double>(payload_bytes_ - moved_bytes_);
  const double whole_s = static_cast<double>(payload_bytes_) / typical_rate;
  // It will finish sooner than a new request.
  if (left_bytes > 0 && left_bytes < rate_ * whole_s) return false;
  const double resend_s = static_cast<double>(moved_bytes_) / typical_rate;
  return observed_s_ - *lagging_since_s_ >
         std::max({min_lag_s, resend_s, slow_start_round_trips * round_trip_s});
}

double typical_rate(std::vector<double> rates) {
  if (rates.empty()) return 0;
  const auto middle = rates.begin() + (std::ssize(rates) - 1) / 2;
  std::ranges::nth_element(rates, middle);
  return *middle;
}

}  // namespace zrun::hub
