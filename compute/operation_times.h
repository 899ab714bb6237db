#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <string>

namespace zrun {

// How long a device's operations took, by name. Any thread may add to it.
class OperationTimes {
 public:
  struct Total {
    int64_t calls = 0;
    double seconds = 0;
    double flops = 0;  // Known for matmuls only.
  };

  // Operations that were queued before this call are left out.
  void start() { is_started_ = true; }
  bool is_started() const { return is_started_; }

  void add(const std::string& name, double seconds, double flops) {
    const std::scoped_lock lock(mutex_);
    Total& total = totals_[name];
    total = {total.calls + 1, total.seconds + seconds, total.flops + flops};
  }

  std::map<std::string, Total> totals() const {
    const std::scoped_lock lock(mutex_);
    return totals_;
  }

 private:
  std::atomic<bool> is_started_ = false;
  mutable std::mutex mutex_;  // Guards totals_.
  std::map<std::string, Total> totals_;
};

}  // namespace zrun
