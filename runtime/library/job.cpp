#include "runtime/job.h"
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
  if (const auto idle = describe_idle_allocation(process_environment, communicator->ranks())) {
    notify("warning: " + *idle);
  }
}

void JobState::give_turn_to(const OptimizerState& optimizer) {
  if (optimizer.number != number_in_turn) {
    end_turn();
    if (const std::optional<int> other = first_to_differ(*communicator, std::to_string(optimizer.number))) {
      throw SharedError(
          ExitStatus::bad_input,
          fmt::format("ranks 0 and {} are using different optimizers; make the same calls in the "
                      "same order on all",
                      *other));
    }
  }
  number_in_turn = optimizer.number;
  engine_in_turn = &optimizer.engine;
}

void JobState::end_turn() {
  if (const Engine* engine = std::exchange(engine_in_turn, nullptr)) engine->finish();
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
