#include "runtime/train/publishing/upload_queue.h"

#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "hub_upload/transfer_display.h"

namespace zrun {
namespace {

using namespace std::chrono_literals;

constexpr double first_pause_s = 1;
constexpr double longest_pause_s = 120;
constexpr double longest_grace_s = 600;

// Linux keeps both priorities for each thread, and hands them to the threads that it starts. They are not the
// lowest, which would starve an upload beside ranks that never sleep.
void lower_thread_priority() {
  constexpr int niceness = 10;
  constexpr int this_thread = 1;                      // IOPRIO_WHO_PROCESS, with the id 0.
  constexpr int last_of_best_effort = (2 << 13) | 7;  // A class and a level.
  ::setpriority(PRIO_PROCESS, 0, std::max(::getpriority(PRIO_PROCESS, 0), niceness));
  ::syscall(SYS_ioprio_set, this_thread, 0, last_of_best_effort);
}

bool is_same_path(const Path& a, const Path& b) {
  return (a / "").lexically_normal() == (b / "").lexically_normal();
}

}  // namespace

UploadQueue::UploadQueue(Priority priority)
    : thread_([this, priority](const hub::Stop& stop) {
        if (priority == Priority::low) lower_thread_priority();
        hub::block_write_signals();
        work(stop);
      }) {}

void UploadQueue::offer(UploadJob job) {
  const Lock lock(mutex_);
  if (waiting_ && waiting_->name != job.name) {
    messages_.emplace_back(
        fmt::format("skipped the upload of {}, since {} is newer", waiting_->name, job.name));
  }
  waiting_ = std::move(job);
  changed_.notify_all();
}

bool UploadQueue::holds(const Path& folder) const {
  const Lock lock(mutex_);
  return (active_ && is_same_path(active_->job.folder, folder)) ||
         (waiting_ && is_same_path(waiting_->folder, folder));
}

// Other messages are about single files and retries, and would crowd the training log.
void UploadQueue::pass_on(const Message& message) {
  if (message.level == Level::info) return;
  const Lock lock(mutex_);
  if (shown_.insert(message.text).second) messages_.push_back(message);
}

void UploadQueue::report_failure(std::string_view what) {
  const Lock lock(mutex_);
  announce_failure(what);
}

void UploadQueue::announce_failure(std::string_view what) {
  if (std::exchange(is_failing_, true)) return;
  messages_.push_back(warning("uploads are failing, and will be tried again: {}", printable_line(what)));
}

std::vector<Message> UploadQueue::take_messages() {
  const Lock lock(mutex_);
  return std::exchange(messages_, {});
}

void UploadQueue::work(const hub::Stop& stop) {
  Lock lock(mutex_);
  while (changed_.wait(lock, stop, [&] { return waiting_.has_value(); }) && !stop.stop_requested()) {
    damage_.reset();
    const double now_s = hub::now_s();
    ActiveUpload& upload = active_.emplace(ActiveUpload{
        .job = std::exchange(waiting_, {}).value_or(UploadJob{}), .started_s = now_s, .advanced_s = now_s});
    run_upload(upload, lock, stop);
    active_.reset();
    changed_.notify_all();
  }
}

void UploadQueue::run_upload(ActiveUpload& upload, Lock& lock, const hub::Stop& stop) {
  for (;;) {
    while (hub::now_s() < next_attempt_s_ && !should_abandon(upload) && !stop.stop_requested()) {
      changed_.wait_for(lock, 100ms);
    }
    if (stop.stop_requested()) return;
    if (should_abandon(upload)) break;
    lock.unlock();
    const bool is_over = attempt(upload, stop);
    lock.lock();
    if (is_over) return;
  }
  messages_.emplace_back(fmt::format(
      "skipped the upload of {}, since it keeps failing and a newer checkpoint exists", upload.job.name));
}

// Returns true if the job is finished: it was uploaded, or it is damaged and can never be.
bool UploadQueue::attempt(ActiveUpload& upload, const hub::Stop& stop) {
  std::stop_source abandon;
  const std::stop_callback link(stop, [&] { abandon.request_stop(); });
  const hub::Observer observer{.notify = [&](const Message& message) { pass_on(message); },
                               .progress =
                                   [&](const TransferProgress& progress) {
                                     const Lock lock(mutex_);
                                     if (abandon.stop_requested()) return;
                                     note_progress(upload, progress);
                                     if (should_abandon(upload)) abandon.request_stop();
                                   },
                               .stop = abandon.get_token()};
  try {
    const std::string url = upload.job.send(observer);
    const Lock lock(mutex_);
    if (std::exchange(is_failing_, false)) messages_.emplace_back("uploads work again");
    if (!url.empty()) {
      messages_.emplace_back(fmt::format("uploaded {} to {}", upload.job.name, printable_line(url)));
    }
    pause_s_ = 0;
    return true;
  } catch (const hub::DamagedFile& damage) {
    const Lock lock(mutex_);
    damage_ = SystemError("{} was not uploaded, because {}; check the disk", upload.job.name, damage.what());
    messages_.push_back(warning("{}", printable_line(damage_->what())));
    return true;
  } catch (const std::exception& exception) {
    const Lock lock(mutex_);
    if (!abandon.stop_requested()) note_failure(upload, as_error(exception));
    pause_s_ = std::clamp(2 * pause_s_, first_pause_s, longest_pause_s);
    next_attempt_s_ = hub::now_s() + pause_s_;
    return false;
  }
}

void UploadQueue::note_progress(ActiveUpload& upload, const TransferProgress& progress) {
  upload.progress = progress;
  if (progress.total.done_bytes > upload.most_done_bytes) {
    upload.most_done_bytes = progress.total.done_bytes;
    upload.advanced_s = hub::now_s();
    upload.stuck_since_s.reset();
  }
  upload.failure.reset();
  if (!progress.trouble.empty()) note_failure(upload, Error(ExitStatus::try_again, progress.trouble));
}

void UploadQueue::note_failure(ActiveUpload& upload, const Error& error) {
  upload.failure = error;
  upload.stuck_since_s = upload.stuck_since_s.value_or(hub::now_s());
  announce_failure(error.what());
}

// Whether to abandon a failing upload for a newer one. It may fail for as long as it had been making
// progress, up to a limit, so that a brief outage does not discard hours of work on a slow link.
bool UploadQueue::should_abandon(const ActiveUpload& upload) const {
  if (!waiting_) return false;
  if (!upload.stuck_since_s) return upload.progress.total.phase.empty() && is_failing_;  // It has not begun.
  const double grace_s = std::min(upload.advanced_s - upload.started_s, longest_grace_s);
  return upload.failure && hub::now_s() - *upload.stuck_since_s >= grace_s;
}

std::optional<Error> UploadQueue::drain(Feedback& feedback, const std::function<bool()>& cancelled,
                                        double timeout_s) {
  const hub::Observer shown = hub::display_observer(feedback);
  const double started_s = hub::now_s();
  std::optional<Error> error;
  Lock lock(mutex_);
  // Retry at once. Earlier failures are no reason to give up.
  pause_s_ = next_attempt_s_ = 0;
  if (active_ && !waiting_) active_->failure.reset();
  while (!error && (active_ || waiting_)) {
    const TransferProgress progress = active_ ? active_->progress : TransferProgress{};
    lock.unlock();
    for (const Message& message : take_messages()) feedback.notify(message);
    if (!progress.total.phase.empty()) shown.progress(progress);
    if (cancelled()) error = Error(ExitStatus::try_again, "the upload was interrupted");
    lock.lock();
    if (!error && active_ && active_->failure) {
      const double stuck_s = hub::now_s() - std::max(active_->stuck_since_s.value_or(0), started_s);
      const bool is_refused = active_->failure->status() != ExitStatus::try_again && !waiting_;
      if (is_refused || (stuck_s >= timeout_s && !should_abandon(*active_))) error = active_->failure;
    }
    if (!error) changed_.wait_for(lock, 100ms);
  }
  if (!active_ && !waiting_) error = damage_;
  lock.unlock();
  if (error) thread_ = {};
  for (const Message& message : take_messages()) feedback.notify(message);
  feedback.progress.clear();
  return error;
}

}  // namespace zrun
