#include "hub_upload/net/connection_pool.h"

#include <utility>

namespace zrun::hub {
namespace {

constexpr double period_s = 5;
constexpr int cooldown_periods = 8;
// With fewer, a slow connection could not be compared with others.
constexpr int min_connections = 4;

}  // namespace

int ConnectionTuner::fewest() const { return std::min(min_connections, most_); }

void ConnectionTuner::observe(double bytes_per_s) {
  if (cooldown_left_ > 0) {
    --cooldown_left_;
    return;
  }
  if (before_step_ != 0 && bytes_per_s < rate_before_step_ * (stepping_up_ ? 1.05 : 0.97)) {
    connections_ = std::exchange(before_step_, 0);
    stepping_up_ = !stepping_up_;
    cooldown_left_ = cooldown_periods;
    return;
  }
  const int next = std::clamp(stepping_up_ ? connections_ * 3 / 2 : connections_ * 2 / 3, fewest(), most_);
  if (next == connections_) {
    before_step_ = 0;
    stepping_up_ = !stepping_up_;
    cooldown_left_ = cooldown_periods;
    return;
  }
  before_step_ = std::exchange(connections_, next);
  rate_before_step_ = bytes_per_s;
}

void ConnectionTuner::back_off() {
  connections_ = std::max(connections_ / 2, fewest());
  before_step_ = 0;
  stepping_up_ = true;
  cooldown_left_ = 1;
}

ConnectionPool::ConnectionPool(int max_connections, std::function<int64_t()> moved_bytes)
    : moved_bytes_(std::move(moved_bytes)),
      semaphore_(max_connections, max_bytes_in_flight),
      tuner_(max_connections),
      period_{now_s(), 0} {}

Semaphore::Permit ConnectionPool::acquire(int64_t bytes, const Stop& stop, int64_t priority) {
  // A larger part breaks the bound whatever else runs, so a few of those may as well run at once.
  constexpr int64_t oversized_at_once = 5;
  return semaphore_.acquire(
      stop, bytes <= max_bytes_in_flight ? bytes : max_bytes_in_flight / oversized_at_once, priority);
}

void ConnectionPool::count_outcome(bool throttled) {
  const std::scoped_lock lock(mutex_);
  const Semaphore::Load load = semaphore_.load();
  const Period next{now_s(), moved_bytes_()};
  ++period_.parts;
  period_.throttled += throttled ? 1 : 0;
  period_.had_queue |= load.has_queue;
  const double elapsed_s = next.started_s - period_.started_s;
  const bool still_shrinking = load.holders > tuner_.connections();
  if (!still_shrinking) {
    if (elapsed_s < period_s) return;
    if (period_.throttled * 3 > period_.parts) {
      tuner_.back_off();
    } else if (period_.had_queue) {  // Without a queue, the disk or the CPU limited the rate.
      tuner_.observe(static_cast<double>(next.moved_before - period_.moved_before) / elapsed_s);
    }
    semaphore_.set_permits(tuner_.connections());
  }
  period_ = next;
}

}  // namespace zrun::hub
