#include "runtime/train/reporting/trackers.h"

#include <thread>

#include "core/stopwatch.h"
#include "core/text.h"

namespace zrun {
namespace {

// Python would otherwise import from the working directory, where W&B keeps a folder named wandb.
constexpr const char* helper_bootstrap =
    "import os, sys; sys.path[:] = filter(None, sys.path); exec(os.environ.pop('ZRUN_TRACKER_HELPER'))";

std::string python_program() {
  const char* chosen = std::getenv("ZRUN_PYTHON");
  return chosen != nullptr && *chosen != 0 ? chosen : "python3";
}

std::string as_json_line(const Json& message) {
  return message.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

Trackers::Trackers(const TrackingSection& settings, const std::string& id, const Json& history, Notify notify)
    : settings_(settings), history_(history), notify_(std::move(notify)) {
  if (settings.logs_to_wandb()) {
    start("W&B", {{"client", "wandb"},
                  {"id", id},
                  {"project", settings.wandb_project},
                  {"entity", settings.wandb_entity},
                  {"name", settings.wandb_name},
                  {"run_id", settings.wandb_run_id},
                  {"mode", settings.wandb_mode}});
  }
  if (settings.logs_to_mlflow()) {
    start("MLflow", {{"client", "mlflow"},
                     {"id", id},
                     {"uri", settings.mlflow_tracking_uri},
                     {"experiment", settings.mlflow_experiment_name},
                     {"name", settings.mlflow_run_name}});
  }
}

// The last entries of a run that failed say the most about it.
Trackers::~Trackers() {
  try {
    for (Tracker& tracker : trackers_) send(tracker);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the run reports its own failure.
  }
}

// The setup may hold a password, so it travels over the socket, which other users cannot list.
void Trackers::start(std::string name, Json setup) {
  Tracker& tracker = trackers_.emplace_back();
  tracker.name = std::move(name);
  setup["settings"] = Json::parse(settings_.settings);
  setup["timeout"] = settings_.timeout.count();
  try {
    tracker.helper
        .emplace(std::vector<std::string>{python_program(), "-c", helper_bootstrap},
                 std::string("ZRUN_TRACKER_HELPER=") + tracker_helper_source())
        .queue_line(as_json_line(setup));
    send(tracker);
  } catch (const SystemError& error) {
    tracker.problem = fmt::format("{}; set ZRUN_PYTHON to a Python that has its client", error.what());
    tracker.status = ExitStatus::bad_input;
  }
}

// Entries stay in the history until the socket has room, so a stuck helper costs no memory.
void Trackers::send(Tracker& tracker) {
  while (tracker.helper && tracker.helper->flush()) {
    if (tracker.queued_entries < history_.size()) {
      tracker.helper->queue_line(as_json_line({{"entry", history_[tracker.queued_entries++]}}));
    } else if (ending_ && !std::exchange(tracker.knows_ending, true)) {
      tracker.helper->queue_line(
          as_json_line({{"ending", ending_ == TrackedEnding::finished ? "finished" : "stopped"}}));
    } else {
      return;
    }
  }
}

void Trackers::receive(Tracker& tracker) {
  if (!tracker.helper) return;
  HelperProcess& helper = *tracker.helper;
  bool is_over = false;
  while (const std::optional<std::string> line = helper.read_line()) {
    // Each line is an event's name, a space and a text.
    const std::string event = line->substr(0, line->find(' '));
    const std::string text = printable_line(trim(line->substr(event.size())));
    if (event == "opened") notify_(fmt::format("tracker  {}: {}", tracker.name, text));
    if (event == "recovered" && std::exchange(tracker.has_warned, false)) {
      notify_(note("{} works again, and has the whole log so far", tracker.name));
    }
    if (event != "opened") tracker.problem = text;
    if (event == "unusable") tracker.status = ExitStatus::bad_input;
    if (event == "done") tracker.status = ExitStatus::done;
    is_over |= is_among(event, {"done", "unusable", "abandoned"});
  }
  if (!is_over && !helper.has_ended()) return;
  if (!is_over) {
    tracker.problem = fmt::format("its helper process ended early; check that {} is Python 3.9 or later",
                                  in_quotes(python_program()));
  }
  helper.kill();
  tracker.helper.reset();
}

void Trackers::send_new_entries() {
  for (Tracker& tracker : trackers_) {
    send(tracker);
    receive(tracker);
    if (tracker.problem.empty() || ending_ || std::exchange(tracker.has_warned, true)) continue;
    notify_(warning("{} is not getting the log ({}); training continues{}. To send the log later, run: {}",
                    tracker.name, tracker.problem, tracker.helper ? ", and zrun keeps trying" : "",
                    settings_.send_command));
  }
}

ExitStatus Trackers::finish(TrackedEnding ending, const std::function<bool()>& cancelled) {
  constexpr double quiet_seconds = 10;
  ending_ = ending;
  const auto timeout = static_cast<double>(settings_.timeout.count());
  const auto is_running = [](const Tracker& tracker) { return tracker.helper.has_value(); };
  const Stopwatch watch;
  bool has_explained = false;
  for (send_new_entries(); std::ranges::any_of(trackers_, is_running); send_new_entries()) {
    if (watch.seconds() >= timeout || cancelled()) break;
    if (watch.seconds() > quiet_seconds && !std::exchange(has_explained, true)) {
      notify_(note("waiting for the trackers, for at most {} seconds (tracker_timeout)", timeout));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }

  ExitStatus status = ExitStatus::done;
  for (Tracker& tracker : trackers_) {
    if (tracker.helper) tracker.helper->kill();
    tracker.helper.reset();
    if (tracker.status == ExitStatus::done) continue;
    if (status != ExitStatus::bad_input) status = tracker.status;
    if (tracker.problem.empty()) {
      tracker.problem = cancelled() ? "a signal ended the wait"
                                    : fmt::format("it took longer than tracker_timeout: {}", timeout);
    }
    notify_(warning("{} does not have the whole log ({}). To send it later, run: {}", tracker.name,
                    tracker.problem, settings_.send_command));
  }
  return status;
}

}  // namespace zrun
