#pragma once

#include <optional>
#include <vector>

#include "core/numbers.h"

namespace zrun::hub {

// Measures one request's rate, in bytes per second, and decides when a new connection would be faster.
class StragglerDetector {
 public:
  StragglerDetector(int64_t payload_bytes, double started_s)
      : payload_bytes_(payload_bytes), started_s_(started_s), observed_s_(started_s) {}

  void observe(int64_t moved_bytes, double time_s);

  bool has_moved_all() const { return moved_bytes_ >= payload_bytes_; }

  // Returns nothing until the request has run long enough to measure, and after it has finished.
  std::optional<double> present_rate() const;
  double average_rate(double time_s) const;

  // True once the request has lagged far behind `typical_rate` for as long as resending its bytes would take.
  // That rule wastes at most as much time as the best choice in hindsight would cost.
  bool should_be_replaced(double typical_rate, double round_trip_s);

 private:
  int64_t payload_bytes_;
  double started_s_;
  double observed_s_;
  double moving_for_s_ = 0;
  int64_t moved_bytes_ = 0;
  double rate_ = 0;
  std::optional<double> lagging_since_s_;
};

// The lower median, or 0 if there are no rates.
double typical_rate(std::vector<double> rates);

}  // namespace zrun::hub
