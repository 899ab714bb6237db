#pragma once

#include <functional>
#include <mutex>

#include "hub_upload/net/tasks.h"

namespace zrun::hub {

// Looks for the fewest connections that fill the link: more only add to what a kill loses, and to the queue
// in front of other traffic. It tries a step, and keeps it if the rate bears it out.
class ConnectionTuner {
 public:
  explicit ConnectionTuner(int most) : most_(most), connections_(most) {}

  int connections() const { return connections_; }

  // Takes the total rate of one period at the present count.
  void observe(double bytes_per_s);
  // The server has refused much of the work of this period.
  void back_off();

 private:
  int fewest() const;

  int most_;
  int connections_;
  bool stepping_up_ = false;
  int before_step_ = 0;  // 0 unless a step is on trial.
  double rate_before_step_ = 0;
  int periods_to_rest_ = 0;
};

// The right to move one part of any file.
class ConnectionPool {
 public:
  // What a kill can lose, with a margin below 256 MB for requests that are not parts.
  static constexpr int64_t max_bytes_in_flight = 240'000'000;

  ConnectionPool(int most_connections, std::function<int64_t()> moved_bytes);

  Gate::Pass acquire(int64_t bytes, const Stop& stop, int64_t rank = 0);

  bool has_queue() const { return gate_.load().has_queue; }

  void count_outcome(bool pushed_back);

 private:
  struct Period {
    double started_s;
    int64_t moved_before;
    int parts = 0;
    int pushed_back = 0;
    bool had_queue = false;
  };

  std::function<int64_t()> moved_bytes_;
  Gate gate_;
  std::mutex mutex_;
  ConnectionTuner tuner_;
  Period period_;
};

}  // namespace zrun::hub
