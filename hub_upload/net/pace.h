#pragma once

#include <optional>
#include <vector>

#include "core/numbers.h"

namespace zrun::hub {

// Follows one request's speed, and says when another connection would do better. Rates are in bytes a second.
class Pace {
 public:
  Pace(int64_t payload_bytes, double started_s)
      : payload_bytes_(payload_bytes), started_s_(started_s), observed_s_(started_s) {}

  void observe(int64_t moved_bytes, double time_s);

  bool has_moved_all() const { return moved_bytes_ >= payload_bytes_; }

  // Nothing before it has moved for long enough to tell, or after it has moved everything.
  std::optional<double> present_rate() const;
  double average_rate(double time_s) const;

  // True once it has lagged far behind `typical_rate` for as long as it would take to send its bytes again.
  // That wastes at most as much time as the best choice in hindsight.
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

// The lower median; 0 for none.
double typical_rate(std::vector<double> rates);

}  // namespace zrun::hub
