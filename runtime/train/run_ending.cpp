#include "runtime/train/run_ending.h"

#include <csignal>

#include "checkpoint/adapter_files.h"
#include "comm/every_rank.h"
#include "runtime/train/publishing/model_card.h"
#include "runtime/train/reporting/profile.h"

namespace zrun {
namespace {

std::string signal_name(int signal) {
  switch (signal) {
    case SIGHUP: return "SIGHUP";
    case SIGINT: return "SIGINT";
    case SIGTERM: return "SIGTERM";
    case SIGUSR1: return "SIGUSR1";
    default: return fmt::format("signal {}", signal);
  }
}

}  // namespace

void RunEnding::finish(const StopRequest& stop) const {
  finish_computing();
  // A signal during the last step only asked for a save, so it must not cancel this one.
  const bool was_asked = stop.signal() != 0;
  const auto cancelled = [&] { return !was_asked && stop.signal() != 0; };
  try {
    if (config.evaluation.loads_best()) saver.load_best_weights();
    saver.save_model(cancelled);
  } catch (const SharedError&) {
    publish_before_failing();
    throw;
  }
  claim.finish();
  if (job().rank() == 0) update_model_card();
  save_profile();
  publish(true, cancelled);
}

void RunEnding::stop_on_signal(int signal) const {
  const int64_t step = session.steps();
  feedback.progress.clear();
  feedback.notify(fmt::format("received {}: saving step {}, then exiting", signal_name(signal), step));
  finish_computing();
  if (!saver.save_now()) {
    publish_before_failing();
    throw SharedError(ExitStatus::failed, "stopped by {}, but step {} could not be saved. {}",
                      signal_name(signal), step, saver.describe_what_is_left());
  }
  save_profile();
  feedback.notify(config.saving.save_only_model
                      ? "stopped; with save_only_model, the checkpoint has the weights alone"
                      : "stopped; resume with --auto_resume_from_checkpoints=true");
  publish(false, [] { return false; });
}

void RunEnding::fail_as_diverged(const std::string& cause) const {
  session.engine().finish();
  saver.save_now();  // The data may be the cause, and the weights may be sound.
  publish_before_failing();
  throw SharedError(ExitStatus::failed, "the run has diverged, and writes no model: " + cause);
}

void RunEnding::fail_after_saving(const SharedError& error) const {
  session.engine().finish();
  const bool is_saved = session.steps() > 0 && saver.save_now();
  publish_before_failing();
  throw SharedError(error.status(),
                    error.what() + (is_saved ? fmt::format("\nStep {} is saved", session.steps()) : ""));
}

void RunEnding::update_model_card() const {
  if (publisher == nullptr) {  // A publisher writes the card when it sends the model.
    if (config.adapter.enabled) {
      write_model_card(config, feedback);
    } else {
      refresh_model_card(config, feedback);
    }
  }
  if (const Path merged = config.saving.output_dir / merged_folder_name; files.exists(merged / config_name)) {
    feedback.notify(
        note("{} is from an earlier run; 'zrun merge' with --overwrite_output_dir=true replaces it",
             merged.string()));
  }
}

void RunEnding::finish_computing() const {
  session.engine().finish();
  if (timed_steps == 0 || job().rank() != 0) return;
  write_operation_times(*session.hardware().operation_times(), timed_steps, config.saving.output_dir, files,
                        feedback.notify);
}

void RunEnding::save_profile() const {
  const Trace* const trace = session.engine().streams().trace;
  if (trace == nullptr) return;
  write_profile(*trace, config.saving.output_dir, files, job(), feedback.notify);
}

void RunEnding::publish(bool with_model, const std::function<bool()>& cancelled) const {
  on_first_rank(job(), [&] {
    if (publisher == nullptr) return saver.prune_after_uploads();
    std::exception_ptr failure;
    try {
      relay_messages(publisher, feedback);
      publisher->finish_checkpoints(feedback, cancelled);
      if (with_model) publisher->send_model(feedback, cancelled);
    } catch (const Error&) {
      failure = std::current_exception();
    }
    relay_messages(publisher, feedback);
    saver.prune_after_uploads();
    if (failure) std::rethrow_exception(failure);
  });
}

// The run has a worse failure to report.
void RunEnding::publish_before_failing() const {
  try {
    publish(false, [] { return false; });
  } catch (const SharedError& error) {
    feedback.notify(warning("{}", error.what()));
  }
}

}  // namespace zrun
