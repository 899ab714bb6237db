#include "comm/every_rank.h"
#include "comm/launcher.h"
#include "runtime/api/state.h"

namespace zrun {
namespace detail {

JobState::JobState(std::chrono::seconds collective_timeout, Notify receiver,
                   std::unique_ptr<JobControl> hosted)
    : notify(std::move(receiver)), timeout(collective_timeout) {
  if (collective_timeout.count() <= 0) {
    throw InputError("a job's timeout must be at least 1 s, not {}", collective_timeout.count());
  }
  control = hosted ? std::move(hosted) : join_job({.notify = notify});
  control->set_timeouts({.collective = timeout});
  if (control->rank() > 0) notify = [](const Message& /*message*/) {};
  if (const auto idle = describe_idle_allocation(process_environment, control->ranks())) {
    notify(warning("{}", *idle));
  }
}

void JobState::switch_to(const OptimizerState& optimizer) {
  if (optimizer.number != active_number) {
    finish_active_engine();
    if (const std::optional<int> other = first_to_differ(*control, std::to_string(optimizer.number))) {
      throw SharedError(ExitStatus::bad_input,
                        "ranks 0 and {} are using different optimizers; make the same calls in the "
                        "same order on all",
                        *other);
    }
  }
  active_number = optimizer.number;
  active_engine = &optimizer.session->engine();
}

void JobState::finish_active_engine() {
  if (const Engine* engine = std::exchange(active_engine, nullptr)) engine->finish();
}

}  // namespace detail

Job::Job(const JobOptions& options)
    : Job(std::make_unique<detail::JobState>(options.timeout,
                                             [receiver = options.notify](const Message& message) {
                                               if (receiver) receiver(message.line());
                                             })) {}

Job::Job(std::unique_ptr<detail::JobState> state) : state_(std::move(state)) {}

Job::~Job() = default;

int Job::rank() const { return state_->control->rank(); }

int Job::ranks() const { return state_->control->ranks(); }

std::vector<std::string> Job::exchange(const std::string& message) {
  return state_->control->exchange(message);
}

void Job::abort() { state_->control->abort(static_cast<int>(ExitStatus::failed)); }

}  // namespace zrun
