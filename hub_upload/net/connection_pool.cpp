#include "hub_upload/net/connection_pool.h"

#include <utility>

namespace zrun::hub {
namespace {

constexpr double period_s = 5;
constexpr int periods_of_rest = 8;
// Fewer would leave nothing to compare a slow connection with.
constexpr int fewest_connections = 4;

}  // namespace

int ConnectionTuner::fewest() const { return std::min(fewest_connections, most_); }

void ConnectionTuner::observe(double bytes_per_s) {
  if (periods_to_rest_ > 0) {
    --periods_to_rest_;
    return;
  }
  if (before_step_ != 0 && bytes_per_s < rate_before_step_ * (stepping_up_ ? 1.05 : 0.97)) {
    connections_ = std::exchange(before_step_, 0);
    stepping_up_ = !stepping_up_;
    periods_to_rest_ = periods_of_rest;
    return;
  }
  const int next = std::clamp(stepping_up_ ? connections_ * 3 / 2 : connections_ * 2 / 3, fewest(), most_);
  if (next == connections_) {
    before_step_ = 0;
    stepping_up_ = !stepping_up_;
    periods_to_rest_ = periods_of_rest;
    return;
  }
  before_step_ = std::exchange(connections_, next);
  rate_before_step_ = bytes_per_s;
}

void ConnectionTuner::back_off() {
  connections_ = std::max(connections_ / 2, fewest());
  before_step_ = 0;
  stepping_up_ = true;
  periods_to_rest_ = 1;
}

ConnectionPool::ConnectionPool(int most_connections, std::function<int64_t()> moved_bytes)
    : moved_bytes_(std::move(moved_bytes)),
      gate_(most_connections, max_bytes_in_flight),
      tuner_(most_connections),
      period_{now_s(), 0} {}

Gate::Pass ConnectionPool::acquire(int64_t bytes, const Stop& stop, int64_t rank) {
  // A larger part breaks the bound whatever else runs, so a few of those may as well run at once.
  constexpr int64_t oversized_at_once = 5;
  return gate_.enter(stop, bytes <= max_bytes_in_flight ? bytes : max_bytes_in_flight / oversized_at_once,
                     rank);
}

void ConnectionPool::count_outcome(bool pushed_back) {
  const std::scoped_lock lock(mutex_);
  const Gate::Load load = gate_.load();
  const Period next{now_s(), moved_bytes_()};
  ++period_.parts;
  period_.pushed_back += pushed_back ? 1 : 0;
  period_.had_queue |= load.has_queue;
  const double elapsed_s = next.started_s - period_.started_s;
  const bool still_shrinking = load.inside > tuner_.connections();
  if (!still_shrinking) {
    if (elapsed_s < period_s) return;
    if (period_.pushed_back * 3 > period_.parts) {
      tuner_.back_off();
    } else if (period_.had_queue) {  // Otherwise the disk or the processor set the rate.
      tuner_.observe(static_cast<double>(next.moved_before - period_.moved_before) / elapsed_s);
    }
    gate_.set_places(tuner_.connections());
  }
  period_ = next;
}

}  // namespace zrun::hub
