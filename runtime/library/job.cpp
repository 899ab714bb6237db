#include "comm/launcher.h"
#include "runtime/library/state.h"

namespace zrun {
namespace detail {

JobState::JobState(const JobOptions& options, const Join& join)
    : notify(options.notify ? options.notify : [](const std::string& /*line*/) {}), timeout(options.timeout) {
  if (options.timeout.count() <= 0) {
    throw InputError("a job's timeout must be at least 1 s, not {}", options.timeout.count());
  }
  communicator = join(notify);
  communicator->set_patience({.collective = timeout});
  if (communicator->rank() > 0) notify = [](const std::string& /*line*/) {};
}

void JobState::give_turn_to(const Engine& engine) {
  const Engine* earlier = std::exchange(engine_in_turn, &engine);
  if (earlier != nullptr && earlier != &engine) earlier->finish();
}

ProgressDisplay JobState::make_display() const {
  return ProgressDisplay({.write = [notify = notify](std::string_view text) {
    if (!trim(text).empty()) notify(std::string(trim(text)));
  }});
}

}  // namespace detail

Job::Job(const JobOptions& options)
    : Job(std::make_unique<detail::JobState>(
          options, [](const Notify& notify) { return join_job({.notify = notify}); })) {}

Job::Job(std::unique_ptr<detail::JobState> state) : state_(std::move(state)) {}

Job::~Job() = default;

int Job::rank() const { return state_->communicator->rank(); }

int Job::ranks() const { return state_->communicator->ranks(); }

std::vector<std::string> Job::exchange(const std::string& message) {
  return state_->communicator->exchange(message);
}

void Job::abort() { state_->communicator->abort(static_cast<int>(ExitStatus::failed)); }

}  // namespace zrun
