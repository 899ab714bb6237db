#include "runtime/train/publishing/upload_queue.h"

#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>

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

// A closed connection or a journal's size limit must be an error of the upload, and not the end of the run.
void block_write_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGPIPE);
  sigaddset(&signals, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

bool is_same_path(const Path& a, const Path& b) {
  return (a / "").lexically_normal() == (b / "").lexically_normal();
}

}  // namespace

UploadQueue::UploadQueue(Priority priority)
    : thread_([this, priority](const hub::Stop& stop) {
        if (priority == Priority::low) lower_thread_priority();
        block_write_signals();
        work(stop);
      }) {}

void UploadQueue::offer(Parcel parcel) {
  const Lock lock(mutex_);
  if (waiting_ && waiting_->name != parcel.name) {
    news_.push_back(fmt::format("skipped the upload of {}, since {} is newer", waiting_->name, parcel.name));
  }
  waiting_ = std::move(parcel);
  changed_.notify_all();
}

bool UploadQueue::holds(const Path& folder) const {
  const Lock lock(mutex_);
  return (turn_ && is_same_path(turn_->parcel.folder, folder)) ||
         (waiting_ && is_same_path(waiting_->folder, folder));
}

// The others are about single files and retries, and would crowd the training log.
void UploadQueue::pass_on(const Message& message) {
  if (message.level == Level::info) return;
  const Lock lock(mutex_);
  if (said_.insert(message.text).second) news_.push_back(message);
}

void UploadQueue::report_failure(std::string_view what) {
  const Lock lock(mutex_);
  announce_failure(what);
}

void UploadQueue::announce_failure(std::string_view what) {
  if (std::exchange(is_failing_, true)) return;
  news_.push_back(warning("uploads are failing, and will be tried again: {}", printable_line(what)));
}

std::vector<Message> UploadQueue::take_news() {
  const Lock lock(mutex_);
  return std::exchange(news_, {});
}

void UploadQueue::work(const hub::Stop& stop) {
  Lock lock(mutex_);
  while (changed_.wait(lock, stop, [&] { return waiting_.has_value(); }) && !stop.stop_requested()) {
    damage_.reset();
    const double now_s = hub::now_s();
    Turn& turn = turn_.emplace(Turn{
        .parcel = std::exchange(waiting_, {}).value_or(Parcel{}), .started_s = now_s, .advanced_s = now_s});
    take_turn(turn, lock, stop);
    turn_.reset();
    changed_.notify_all();
  }
}

void UploadQueue::take_turn(Turn& turn, Lock& lock, const hub::Stop& stop) {
  for (;;) {
    while (hub::now_s() < next_attempt_s_ && !gives_way(turn) && !stop.stop_requested()) {
      changed_.wait_for(lock, 100ms);
    }
    if (stop.stop_requested()) return;
    if (gives_way(turn)) break;
    lock.unlock();
    const bool is_over = attempt(turn, stop);
    lock.lock();
    if (is_over) return;
  }
  news_.push_back(fmt::format("skipped the upload of {}, since it is failing and a newer one is there",
                              turn.parcel.name));
}

// Whether the parcel has arrived, or never will.
bool UploadQueue::attempt(Turn& turn, const hub::Stop& stop) {
  std::stop_source abandon;
  const std::stop_callback link(stop, [&] { abandon.request_stop(); });
  const hub::Observer observer{.notify = [&](const Message& message) { pass_on(message); },
                               .progress =
                                   [&](const TransferProgress& progress) {
                                     const Lock lock(mutex_);
                                     if (abandon.stop_requested()) return;
                                     note_progress(turn, progress);
                                     if (gives_way(turn)) abandon.request_stop();
                                   },
                               .stop = abandon.get_token()};
  try {
    const std::string url = turn.parcel.send(observer);
    const Lock lock(mutex_);
    if (std::exchange(is_failing_, false)) news_.emplace_back("uploads work again");
    if (!url.empty()) {
      news_.push_back(fmt::format("uploaded {} to {}", turn.parcel.name, printable_line(url)));
    }
    pause_s_ = 0;
    return true;
  } catch (const hub::DamagedFile& damage) {
    const Lock lock(mutex_);
    damage_ = SystemError("{} was not uploaded, because {}; check the disk", turn.parcel.name, damage.what());
    news_.push_back(warning("{}", printable_line(damage_->what())));
    return true;
  } catch (const std::exception& exception) {
    const Lock lock(mutex_);
    if (!abandon.stop_requested()) note_failure(turn, as_error(exception));
    pause_s_ = std::clamp(2 * pause_s_, first_pause_s, longest_pause_s);
    next_attempt_s_ = hub::now_s() + pause_s_;
    return false;
  }
}

void UploadQueue::note_progress(Turn& turn, const TransferProgress& progress) {
  turn.progress = progress;
  if (progress.total.done_bytes > turn.most_done_bytes) {
    turn.most_done_bytes = progress.total.done_bytes;
    turn.advanced_s = hub::now_s();
    turn.stuck_since_s.reset();
  }
  turn.failure.reset();
  if (!progress.trouble.empty()) note_failure(turn, Error(ExitStatus::try_again, progress.trouble));
}

void UploadQueue::note_failure(Turn& turn, const Error& error) {
  turn.failure = error;
  turn.stuck_since_s = turn.stuck_since_s.value_or(hub::now_s());
  announce_failure(error.what());
}

// A failure may last as long as the work that it would waste, or one hiccup could undo hours on a slow link.
bool UploadQueue::gives_way(const Turn& turn) const {
  if (!waiting_) return false;
  if (!turn.stuck_since_s) return turn.progress.total.phase.empty() && is_failing_;  // It has not begun.
  const double grace_s = std::min(turn.advanced_s - turn.started_s, longest_grace_s);
  return turn.failure && hub::now_s() - *turn.stuck_since_s >= grace_s;
}

std::optional<Error> UploadQueue::drain(Feedback& feedback, const std::function<bool()>& cancelled,
                                        double patience_s) {
  const hub::Observer shown = hub::display_observer(feedback);
  const double started_s = hub::now_s();
  std::optional<Error> obstacle;
  Lock lock(mutex_);
  // Only an attempt from now on is a reason to give up.
  pause_s_ = next_attempt_s_ = 0;
  if (turn_ && !waiting_) turn_->failure.reset();
  while (!obstacle && (turn_ || waiting_)) {
    const TransferProgress progress = turn_ ? turn_->progress : TransferProgress{};
    lock.unlock();
    for (const Message& message : take_news()) feedback.notify(message);
    if (!progress.total.phase.empty()) shown.progress(progress);
    if (cancelled()) obstacle = Error(ExitStatus::try_again, "the upload was interrupted");
    lock.lock();
    if (!obstacle && turn_ && turn_->failure) {
      const double stuck_s = hub::now_s() - std::max(turn_->stuck_since_s.value_or(0), started_s);
      const bool is_refused = turn_->failure->status() != ExitStatus::try_again && !waiting_;
      if (is_refused || (stuck_s >= patience_s && !gives_way(*turn_))) obstacle = turn_->failure;
    }
    if (!obstacle) changed_.wait_for(lock, 100ms);
  }
  if (!turn_ && !waiting_) obstacle = damage_;
  lock.unlock();
  if (obstacle) thread_ = {};
  for (const Message& message : take_news()) feedback.notify(message);
  feedback.progress.clear();
  return obstacle;
}

}  // namespace zrun
