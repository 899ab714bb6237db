#include "runtime/train/run_ending.h"

#include "checkpoint/adapter_files.h"
#include "comm/every_rank.h"
#include "runtime/train/publishing/model_card.h"
#include "runtime/train/reporting/profile.h"

namespace zrun {

void RunEnding::finish(const StopRequest& stop) const {
  finish_computing();
  // A signal that has only asked for the save is no reason to give it up.
  const bool was_asked = stop.signal() != 0;
  const auto cancelled = [&] { return !was_asked && stop.signal() != 0; };
  try {
    parts_.saver.save_model(cancelled);
  } catch (const SharedError&) {
    publish_before_failing();
    throw;
  }
  parts_.claim.finish();
  if (parts_.communicator.rank() == 0) update_what_describes_the_result();
  save_profile();
  publish(true, cancelled);
}

void RunEnding::stop_early(int signal, int64_t step) const {
  parts_.feedback.progress.clear();
  parts_.feedback.notify(fmt::format("signal {} asks the run to stop, so it saves step {}", signal, step));
  finish_computing();
  if (!parts_.saver.save_now()) {
    publish_before_failing();
    throw SharedError(ExitStatus::failed,
                      fmt::format("stopped by signal {}, but step {} could not be saved. {}", signal, step,
                                  parts_.saver.describe_what_is_left()));
  }
  save_profile();
  parts_.feedback.notify(parts_.config.saving.save_only_model
                             ? "stopped; with save_only_model, the checkpoint has the weights alone"
                             : "stopped; go on with --auto_resume_from_checkpoints=true");
  publish(false, [] { return false; });
}

void RunEnding::fail_as_diverged(const std::string& cause) const {
  parts_.engine.finish();
  parts_.saver.save_now();  // In case the data is at fault, and the weights are sound.
  publish_before_failing();
  throw SharedError(ExitStatus::failed, "the run has diverged, and writes no model: " + cause);
}

void RunEnding::update_what_describes_the_result() const {
  const Config& config = parts_.config;
  if (parts_.publisher == nullptr) {  // A publisher writes the card when it sends the model.
    if (config.adapter.enabled) {
      write_model_card(config, parts_.feedback);
    } else {
      refresh_model_card(config, parts_.feedback);
    }
  }
  if (const Path merged = config.saving.output_dir / merged_folder_name;
      parts_.files.exists(merged / config_name)) {
    parts_.feedback.notify(
        note("{} is from an earlier run; 'zrun merge' with --overwrite_output_dir=true replaces it",
             merged.string()));
  }
}

void RunEnding::finish_computing() const {
  parts_.engine.finish();
  if (parts_.timed_steps == 0 || parts_.communicator.rank() != 0) return;
  write_operation_times(*parts_.operation_times, parts_.timed_steps, parts_.config.saving.output_dir,
                        parts_.files, parts_.feedback.notify);
}

void RunEnding::save_profile() const {
  if (parts_.trace == nullptr) return;
  write_profile(*parts_.trace, parts_.config.saving.output_dir, parts_.files, parts_.communicator,
                parts_.feedback.notify);
}

void RunEnding::publish(bool with_model, const std::function<bool()>& cancelled) const {
  Publisher* const publisher = parts_.publisher;
  on_first_rank(parts_.communicator, [&] {
    if (publisher == nullptr) return parts_.saver.tidy_up();
    std::exception_ptr failure;
    try {
      relay_messages(publisher, parts_.feedback);
      publisher->finish_checkpoints(parts_.feedback, cancelled);
      if (with_model) publisher->send_model(parts_.feedback, cancelled);
    } catch (const Error&) {
      failure = std::current_exception();
    }
    relay_messages(publisher, parts_.feedback);
    parts_.saver.tidy_up();
    if (failure) std::rethrow_exception(failure);
  });
}

// The run has a worse failure to report.
void RunEnding::publish_before_failing() const {
  try {
    publish(false, [] { return false; });
  } catch (const SharedError& error) {
    parts_.feedback.notify(warning("{}", error.what()));
  }
}

}  // namespace zrun
