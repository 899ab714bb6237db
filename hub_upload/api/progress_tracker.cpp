#include "hub_upload/api/progress_tracker.h"

namespace zrun::hub {

void ProgressTracker::run(const Observer& observer, const std::function<void(const Stop&)>& work) {
  using namespace std::chrono_literals;
  TaskGroup::run(observer.stop, [&](TaskGroup& group) {
    std::packaged_task<void()> task([&] {
      block_write_signals();
      work(group.stop());
    });
    std::future<void> outcome = task.get_future();
    group.start(std::move(task));
    while (outcome.wait_for(100ms) != std::future_status::ready) report(observer);
    report(observer);
    outcome.get();
  });
}

void ProgressTracker::report(const Observer& observer) {
  std::unique_lock lock(mutex_);
  const std::vector<Message> messages = std::exchange(messages_, {});
  TransferProgress progress = ended_;
  for (const Entry* entry : entries_) {
    progress.active.push_back(entry->shown_);
    entry->add_to(progress.total);
  }
  lock.unlock();
  for (const Message& message : messages) observer.notify(message);
  observer.progress(progress);
}

void ProgressTracker::notify(Message message) {
  const std::scoped_lock lock(mutex_);
  messages_.push_back(std::move(message));
}

void ProgressTracker::set_phase(std::string_view phase) {
  const std::scoped_lock lock(mutex_);
  ended_.total.phase = phase;
}

void ProgressTracker::set_trouble(std::string trouble) {
  const std::scoped_lock lock(mutex_);
  ended_.trouble = std::move(trouble);
}

void ProgressTracker::expect_files(int64_t files, int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  ended_ = {.total = {.phase = ended_.total.phase, .size_bytes = bytes}, .files = files};
}

ProgressTracker::Entry::Entry(ProgressTracker& tracker, std::string path, int64_t size_bytes)
    : tracker_(tracker), shown_{.path = std::move(path), .phase = waiting_phase, .size_bytes = size_bytes} {
  const std::scoped_lock lock(tracker_.mutex_);
  tracker_.entries_.push_back(this);
}

ProgressTracker::Entry::~Entry() {
  const std::scoped_lock lock(tracker_.mutex_);
  tracker_.entries_.remove(this);
  add_to(tracker_.ended_.total);
}

void ProgressTracker::Entry::add_to(FileProgress& total) const {
  total.done_bytes += transferred_.done_bytes;
  total.kept_bytes += transferred_.kept_bytes;
}

void ProgressTracker::Entry::begin(std::string_view phase, int64_t kept_bytes, bool is_transfer) {
  const std::scoped_lock lock(tracker_.mutex_);
  shown_.phase = phase;
  shown_.done_bytes = shown_.kept_bytes = kept_bytes;
  is_transfer_ = is_transfer;
  if (is_transfer) transferred_.done_bytes = transferred_.kept_bytes = kept_bytes;
}

void ProgressTracker::Entry::set_phase(std::string_view phase) {
  const std::scoped_lock lock(tracker_.mutex_);
  shown_.phase = phase;
}

void ProgressTracker::Entry::advance(int64_t bytes) {
  const std::scoped_lock lock(tracker_.mutex_);
  shown_.done_bytes += bytes;
  if (is_transfer_) transferred_.done_bytes += bytes;
}

void ProgressTracker::Entry::finish() {
  const std::scoped_lock lock(tracker_.mutex_);
  transferred_.kept_bytes += shown_.size_bytes - transferred_.done_bytes;
  transferred_.done_bytes = shown_.size_bytes;
  ++tracker_.ended_.files_done;
}

void ProgressTracker::Part::show(int64_t moved, int64_t whole) {
  const double fraction = static_cast<double>(moved) / static_cast<double>(std::max<int64_t>(whole, 1));
  const auto bytes = static_cast<int64_t>(fraction * static_cast<double>(bytes_));
  entry_.advance(bytes - std::exchange(shown_bytes_, bytes));
}

void ProgressTracker::Part::complete() { entry_.advance(bytes_ - std::exchange(shown_bytes_, 0)); }

}  // namespace zrun::hub
