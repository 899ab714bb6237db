#include "hub_upload/api/progress_board.h"

namespace zrun::hub {

void ProgressBoard::relay(const Observer& observer, const std::function<void(const Stop&)>& work) {
  using namespace std::chrono_literals;
  TaskGroup::run(observer.stop, [&](TaskGroup& group) {
    std::packaged_task<void()> task([&] {
      keep_write_signals_away();
      work(group.stop());
    });
    std::future<void> outcome = task.get_future();
    group.start(std::move(task));
    while (outcome.wait_for(100ms) != std::future_status::ready) report(observer);
    report(observer);
    outcome.get();
  });
}

void ProgressBoard::report(const Observer& observer) {
  std::unique_lock lock(mutex_);
  const std::vector<Message> messages = std::exchange(messages_, {});
  TransferProgress progress = ended_;
  for (const Line* line : lines_) {
    progress.active.push_back(line->shown_);
    line->add_to(progress.total);
  }
  lock.unlock();
  for (const Message& message : messages) observer.notify(message);
  observer.progress(progress);
}

void ProgressBoard::say(Message message) {
  const std::scoped_lock lock(mutex_);
  messages_.push_back(std::move(message));
}

void ProgressBoard::set_phase(std::string_view phase) {
  const std::scoped_lock lock(mutex_);
  ended_.total.phase = phase;
}

void ProgressBoard::set_trouble(std::string trouble) {
  const std::scoped_lock lock(mutex_);
  ended_.trouble = std::move(trouble);
}

void ProgressBoard::expect_files(int64_t files, int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  ended_ = {.total = {.phase = ended_.total.phase, .size_bytes = bytes}, .files = files};
}

ProgressBoard::Line::Line(ProgressBoard& board, std::string path, int64_t size_bytes)
    : board_(board), shown_{.path = std::move(path), .phase = "waiting", .size_bytes = size_bytes} {
  const std::scoped_lock lock(board_.mutex_);
  board_.lines_.push_back(this);
}

ProgressBoard::Line::~Line() {
  const std::scoped_lock lock(board_.mutex_);
  board_.lines_.remove(this);
  add_to(board_.ended_.total);
}

void ProgressBoard::Line::add_to(FileProgress& total) const {
  total.done_bytes += transferred_.done_bytes;
  total.kept_bytes += transferred_.kept_bytes;
}

void ProgressBoard::Line::begin(std::string_view phase, int64_t kept_bytes, bool is_transfer) {
  const std::scoped_lock lock(board_.mutex_);
  shown_.phase = phase;
  shown_.done_bytes = shown_.kept_bytes = kept_bytes;
  is_transfer_ = is_transfer;
  if (is_transfer) transferred_.done_bytes = transferred_.kept_bytes = kept_bytes;
}

void ProgressBoard::Line::set_phase(std::string_view phase) {
  const std::scoped_lock lock(board_.mutex_);
  shown_.phase = phase;
}

void ProgressBoard::Line::advance(int64_t bytes) {
  const std::scoped_lock lock(board_.mutex_);
  shown_.done_bytes += bytes;
  if (is_transfer_) transferred_.done_bytes += bytes;
}

void ProgressBoard::Line::finish() {
  const std::scoped_lock lock(board_.mutex_);
  transferred_.kept_bytes += shown_.size_bytes - transferred_.done_bytes;
  transferred_.done_bytes = shown_.size_bytes;
  ++board_.ended_.files_done;
}

void ProgressBoard::Share::show(int64_t moved, int64_t whole) {
  const double fraction = static_cast<double>(moved) / static_cast<double>(std::max<int64_t>(whole, 1));
  const auto bytes = static_cast<int64_t>(fraction * static_cast<double>(bytes_));
  line_.advance(bytes - std::exchange(shown_bytes_, bytes));
}

void ProgressBoard::Share::complete() { line_.advance(bytes_ - std::exchange(shown_bytes_, 0)); }

}  // namespace zrun::hub
