#include "hub_upload/net/tasks.h"

#include <csignal>

namespace zrun::hub {

void sleep_for(double seconds, const Stop& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, std::chrono::duration<double>(seconds),
                                         [] { return false; });
  throw_if_stopped(stop);
}

void block_write_signals() {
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

Semaphore::Permit Semaphore::acquire(const Stop& stop, int64_t weight, int64_t priority) {
  expect(weight <= max_weight_, "a weight within the semaphore's limit");
  std::unique_lock lock(mutex_);
  const auto place = queue_.emplace(priority, tickets_++).first;
  changed_.wait(lock, stop, [&] {
    return place == queue_.begin() && holders_ < permits_ && held_weight_ + weight <= max_weight_;
  });
  queue_.erase(place);
  changed_.notify_all();
  throw_if_stopped(stop);
  ++holders_;
  held_weight_ += weight;
  lock.unlock();
  return Permit(this, [this, weight](void* /*semaphore*/) {
    const std::scoped_lock leaving(mutex_);
    --holders_;
    held_weight_ -= weight;
    changed_.notify_all();
  });
}

void Semaphore::set_permits(int permits) {
  const std::scoped_lock lock(mutex_);
  permits_ = permits;
  changed_.notify_all();
}

Semaphore::Load Semaphore::load() const {
  const std::scoped_lock lock(mutex_);
  return {holders_, !queue_.empty()};
}

}  // namespace zrun::hub
