#pragma once

#include <functional>
#include <mutex>

#include "hub_upload/net/tasks.h"

namespace zrun::hub {

// Finds the fewest connections that saturate the network. More would only increase what a kill loses, and
// delay other traffic. It tries a change, and keeps it if the measured rate confirms it.
class ConnectionTuner {
 public:
  explicit ConnectionTuner(int most) : most_(most), connections_(most) {}

  int connections() const { return connections_; }

  // Takes the total rate of one period with the current number of connections.
  void observe(double bytes_per_s);
  // Call this when the server has throttled many requests in a period.
  void back_off();

 private:
  int fewest() const;

  int most_;
  int connections_;
  bool stepping_up_ = false;
  int before_step_ = 0;  // 0 unless a change is being tried.
  double rate_before_step_ = 0;
  int cooldown_left_ = 0;
};

// Limits how many parts, of all files, are transferred at once.
class ConnectionPool {
 public:
  // Bounds what a kill can lose. It leaves a margin below 256 MB for other requests.
  static constexpr int64_t max_bytes_in_flight = 240'000'000;

  ConnectionPool(int max_connections, std::function<int64_t()> moved_bytes);

  Semaphore::Permit acquire(int64_t bytes, const Stop& stop, int64_t priority = 0);

  bool has_queue() const { return semaphore_.load().has_queue; }

  void count_outcome(bool throttled);

 private:
  struct Period {
    double started_s;
    int64_t moved_before;
    int parts = 0;
    int throttled = 0;
    bool had_queue = false;
  };

  std::function<int64_t()> moved_bytes_;
  Semaphore semaphore_;
  std::mutex mutex_;
  ConnectionTuner tuner_;
  Period period_;
};

}  // namespace zrun::hub
