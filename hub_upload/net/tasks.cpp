#include "hub_upload/net/tasks.h"

#include <atomic>
#include <csignal>

namespace zrun::hub {

void throw_if_stopped(const Stop& stop) {
  if (stop.stop_requested()) throw Cancelled();
}

void sleep_for(double seconds, const Stop& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, std::chrono::duration<double>(seconds),
                                         [] { return false; });
  throw_if_stopped(stop);
}

void keep_write_signals_away() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGPIPE, SIGXFSZ}) sigaddset(&signals, signal);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

double now_s() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void TaskGroup::run(const Stop& outer_stop, const std::function<void(TaskGroup&)>& spawn) {
  TaskGroup group;
  const std::stop_callback pass_on(outer_stop, [&] { group.stop_source_.request_stop(); });
  group.guard([&] { spawn(group); });
  group.tasks_.clear();  // Waits for each.
  if (group.first_failure_) std::rethrow_exception(group.first_failure_);
}

void TaskGroup::guard(const std::function<void()>& work) {
  try {
    work();
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    if (!first_failure_) first_failure_ = std::current_exception();
    stop_source_.request_stop();
  }
}

void for_each_in_parallel(size_t count, size_t threads, const Stop& stop,
                          const std::function<void(size_t, const Stop&)>& visit) {
  std::atomic<size_t> next = 0;
  TaskGroup::run(stop, [&](TaskGroup& group) {
    for (size_t thread = 0; thread < std::min(threads, count); ++thread) {
      group.start([&] {
        for (size_t index = next++; index < count; index = next++) {
          throw_if_stopped(group.stop());
          visit(index, group.stop());
        }
      });
    }
  });
}

Gate::Pass Gate::enter(const Stop& stop, int64_t weight, int64_t rank) {
  expect(weight <= most_weight_, "a weight that the gate can admit");
  std::unique_lock lock(mutex_);
  const auto place = queue_.emplace(rank, tickets_++).first;
  changed_.wait(lock, stop, [&] {
    return place == queue_.begin() && inside_ < places_ && weight_inside_ + weight <= most_weight_;
  });
  queue_.erase(place);
  changed_.notify_all();
  throw_if_stopped(stop);
  ++inside_;
  weight_inside_ += weight;
  lock.unlock();
  return Pass(this, [this, weight](void* /*gate*/) {
    const std::scoped_lock leaving(mutex_);
    --inside_;
    weight_inside_ -= weight;
    changed_.notify_all();
  });
}

void Gate::set_places(int places) {
  const std::scoped_lock lock(mutex_);
  places_ = places;
  changed_.notify_all();
}

Gate::Load Gate::load() const {
  const std::scoped_lock lock(mutex_);
  return {inside_, !queue_.empty()};
}

}  // namespace zrun::hub
