#include "runtime/train/saver.h"

#include <thread>

#include "comm/every_rank.h"
#include "runtime/session/state_transfer.h"
#include "runtime/train/setup/run_facts.h"

namespace zrun {
namespace {

proto::Manifest describe_checkpoint(const RunSetup& setup, const TrainingLog& log, const Engine& engine,
                                    const proto::RunFacts& facts) {
  proto::Manifest manifest = describe_state(engine);
  *manifest.mutable_progress() = log.progress();
  manifest.mutable_progress()->set_next_learning_rate(setup.plan.learning_rate(log.progress().step() + 1));
  manifest.set_weights_only(setup.config.saving.save_only_model);
  manifest.mutable_run()->MergeFrom(facts);
  return manifest;
}

}  // namespace

Saver::Saver(Parts parts)
    : parts_(std::move(parts)),
      config_(parts_.setup.config),
      folder_(parts_.claim.folder()),
      facts_(make_on_every_rank(parts_.communicator, [&] { return describe_run(parts_.setup); })),
      model_(parts_.setup.model.parameters.layout.tensors(), config_.trained_type()),
      stream_(parts_.device.make_stream(StreamRole::communication)),
      updated_(parts_.device.make_event()),
      state_(owned_state(parts_.engine, *stream_)),
      budget_(parts_.setup, parts_.engine.sharding(), parts_.files),
      pruner_(parts_.files, folder_, parts_.notify),
      saved_step_(parts_.log.progress().step()),
      saved_updates_(parts_.log.progress().updates()) {
  if (const auto& checkpoint = parts_.setup.source.checkpoint) saved_in_ = checkpoint->folder();
  on_first_rank(parts_.communicator, [&] {
    budget_.check_run(saved_step_, parts_.notify);
    try {
      if (config_.saving.keeps_rolling_checkpoint()) budget_.check_rolling_checkpoint(saved_step_);
    } catch (const SystemError& error) {
      parts_.notify(note("more than {:g} minutes of training may be unsaved, because {}",
                         config_.saving.max_unsaved_minutes, error.what()));
    }
  });
  on_every_rank(parts_.communicator, [&] {
    try {
      if (config_.saving.save_from_copy) copy_.emplace(state_);
    } catch (const std::bad_alloc&) {
      throw SystemError("out of host memory for a second copy of the state; set save_from_copy: false");
    }
  });
}

SaveOrder Saver::make_order() {
  parts_.engine.stream().record(*updated_);
  stream_->wait(*updated_);
  SaveOrder order{
      .step = parts_.log.progress().step(), .model = &model_, .state = state_, .trace = parts_.trace};
  if (parts_.communicator.rank() == 0) {
    order.small_files = parts_.setup.model.companion_files;
    order.small_files[std::string(trainer_state_name)] = parts_.log.trainer_state();
  }
  return order;
}

void Saver::check_space(const std::function<void()>& check) {
  on_first_rank(parts_.communicator, [&] {
    try {
      check();
    } catch (const Error&) {
      begin_pruning();
      pruner_.finish();
      folder_.discard_staging();
      check();
    }
  });
}

void Saver::secure_folder() {
  pruner_.finish();
  OutputClaim::Tenure tenure = OutputClaim::Tenure::held;
  try {
    tenure = parts_.claim.secure(facts_.run_id(), saved_step_);
  } catch (const SharedError&) {
    return;  // The disk fails, which the save that follows will report.
  }
  if (tenure == OutputClaim::Tenure::held) return;
  saved_in_.reset();
  if (tenure == OutputClaim::Tenure::renewed) {
    const auto is_there = [&] { return parts_.files.exists(folder_.checkpoint(saved_step_)) ? "yes" : ""; };
    if (!text_from_first_rank(parts_.communicator, is_there).empty()) {
      saved_in_ = folder_.checkpoint(saved_step_);
    }
    return parts_.notify(
        note("output_dir {} was moved or deleted, so the run has claimed it again", folder_.path().string()));
  }
  is_displaced_ = true;
  start_writing(Occasion::stop);
  advance(true);
  throw SharedError(ExitStatus::failed,
                    fmt::format("another job has taken output_dir {}, so this one has stopped. {}{}",
                                config_.saving.output_dir.string(), describe_what_is_left(),
                                is_saved() ? "; resume with --output_dir=" + folder_.path().string() +
                                                 " --auto_resume_from_checkpoints=true"
                                           : ""));
}

void Saver::begin_checkpoint(Occasion occasion) {
  finish();
  secure_folder();
  // While steps are skipped the state stands still, and more checkpoints of it would only fill the disk.
  if (!is_saved()) start_writing(occasion);
}

void Saver::start_writing(Occasion occasion) {
  const int64_t step = parts_.log.progress().step();
  occasion_ = occasion;
  since_last_try_ = {};
  try {
    check_space([&] {
      if (is_displaced_) return;  // The budget is about output_dir.
      if (occasion == Occasion::rolling) return budget_.check_rolling_checkpoint(step);
      budget_.check_checkpoint(step, occasion == Occasion::stop ? ModelFollows::no : ModelFollows::yes);
    });
    SaveOrder order = make_order();
    order.manifest = describe_checkpoint(parts_.setup, parts_.log, parts_.engine, facts_);
    order.is_rolling = occasion == Occasion::rolling;
    if (copy_) order.copy = &*copy_;
    if (config_.publishing.publishes_saves()) order.whole_hashes = WholeHashes::yes;
    save_.emplace(parts_.communicator, parts_.files, folder_, std::move(order));
    saving_updates_ = parts_.log.progress().updates();
    holds_state_ = true;
    if (occasion != Occasion::rolling) retry_step_ = 0;
    waited_seconds_ = since_last_try_.seconds();
  } catch (const SharedError& error) {
    note_failure(step, error);
  }
}

// The work is safe only once the checkpoint is written, so that begins early by the time that it will take.
bool Saver::is_overdue(double step_seconds) const {
  if (save_ || !config_.saving.keeps_rolling_checkpoint()) return false;
  const double limit = 60 * config_.saving.max_unsaved_minutes;
  if (last_try_failed_) return since_last_try_.seconds() >= limit / 4;
  const double writing = std::min(1.5 * last_save_seconds_.value_or(limit / 8), limit / 2);
  return since_last_try_.seconds() + step_seconds + writing >= limit;
}

void Saver::begin_rolling_checkpoint() { begin_checkpoint(Occasion::rolling); }

std::string Saver::describe_what_is_left() const {
  if (!saved_in_) return "The run has no checkpoint, so its training is lost";
  if (config_.saving.save_only_model) {
    return fmt::format("What is left is {}, which has the weights of step {}", saved_in_->string(),
                       saved_step_);
  }
  if (is_saved()) {
    return fmt::format("Nothing is lost: {} holds step {}, and loads as it is", saved_in_->string(),
                       saved_step_);
  }
  return fmt::format("The newest checkpoint is {}, so a resume repeats the steps after {}",
                     saved_in_->string(), saved_step_);
}

// The gaps double, so that a disk which stays broken costs little. A rolling checkpoint goes by the clock.
void Saver::note_failure(int64_t step, const Error& error) {
  last_try_failed_ = true;
  if (occasion_ != Occasion::rolling) {
    retry_gap_ = std::clamp<int64_t>(2 * retry_gap_, 1, mebi);
    retry_step_ = parts_.log.progress().step() + retry_gap_;
  }
  parts_.notify(warning("saving the checkpoint of step {} failed{}: {}", step,
                        occasion_ == Occasion::stop ? "" : ", and the run goes on", error.what()));
}

void Saver::advance(bool wait) {
  if (!save_) return;
  const int64_t step = save_->step();
  const Stopwatch watch;
  try {
    const bool is_published = save_->advance(wait);
    waited_seconds_ += watch.seconds();
    if (!is_published) return;
    parts_.notify(fmt::format("saved {} ({} in {:.2f} s; training waited {:.2f} s)",
                              folder_.checkpoint(step).string(), format_bytes(save_->bytes()),
                              save_->disk_seconds(), waited_seconds_));
    saved_step_ = step;
    saved_updates_ = saving_updates_;
    since_saved_ = {};
    saved_in_ = folder_.checkpoint(step);
    last_save_seconds_ = since_last_try_.seconds();
    last_try_failed_ = false;
    retry_gap_ = 0;
    const bool is_wanted =
        occasion_ != Occasion::rolling || (parts_.publisher != nullptr && parts_.publisher->takes_rolling());
    if (is_wanted && !is_displaced_) offer_to_hub();
  } catch (const SharedError& error) {
    note_failure(step, error);
  }
  save_.reset();
  holds_state_ = false;
}

void Saver::prune() {
  if (proven_step_ >= saved_step_ && std::exchange(pruned_for_step_, saved_step_) != saved_step_) {
    begin_pruning();
  }
}

void Saver::begin_pruning() {
  if (parts_.communicator.rank() != 0 || proven_step_ < saved_step_) return;
  pruner_.begin(
      {saved_step_, config_.saving.save_total_limit, facts_.run_id(), [this](const Path& checkpoint) {
         return parts_.publisher != nullptr && parts_.publisher->needs(checkpoint);
       }});
}

void Saver::offer_to_hub() const {
  const Path checkpoint = folder_.checkpoint(saved_step_);
  if (parts_.publisher == nullptr || !config_.publishing.publishes_saves()) return;
  if (parts_.files.exists(checkpoint / manifest_name)) parts_.publisher->offer(checkpoint);
}

// All ranks wait here for the slowest disk, rather than in a collective that has a deadline.
void Saver::release_state() {
  if (!save_ || !std::exchange(holds_state_, false)) return;
  const TracedScope traced(parts_.trace, {Lane::host, "wait for checkpoint", save_->step()});
  const Stopwatch watch;
  save_->await_release();
  waited_seconds_ += watch.seconds();
  advance(false);
}

void Saver::step_done() {
  const proto::Progress& progress = parts_.log.progress();
  const int64_t step = progress.step();
  // A step tries the weights from before its update. Those after the last step have been checked too.
  if (progress.skips_in_a_row() == 0 && progress.high_losses_in_a_row() == 0) {
    proven_step_ = step == parts_.setup.plan.total_steps() ? step : step - 1;
  }
  advance(false);
  prune();
  if (parts_.setup.plan.saves_after(step) || (step == 1 && config_.saving.save_first_step) ||
      (retry_step_ > 0 && step >= retry_step_)) {
    begin_checkpoint(Occasion::scheduled);
  }
}

void Saver::finish() {
  advance(true);
  prune();
}

bool Saver::save_now() {
  begin_checkpoint(Occasion::stop);
  finish();
  if (occasion_ == Occasion::rolling) offer_to_hub();  // It has this step, and is the last of this job.
  return is_saved();
}

void Saver::write_model() {
  check_space([&] { budget_.check_model(parts_.log.progress().step()); });
  SaveOrder order = make_order();
  order.run_id = facts_.run_id();
  if (parts_.communicator.rank() == 0) order.earlier_model = parts_.claim.fate_of_earlier_model(order.run_id);
  FolderSave save(parts_.communicator, parts_.files, folder_, std::move(order));
  save.advance(true);
  if (const std::optional<Path>& folder = save.set_aside_in()) {
    parts_.notify(note("moved earlier files that this model does not supersede into {}", folder->string()));
  }
}

void Saver::save_model(const std::function<bool()>& cancelled) {
  using namespace std::chrono_literals;
  finish();
  // Waiting for longer than the unsaved steps took would cost more than training them again.
  const double patience_s = std::min(static_cast<double>(config_.saving.final_save_timeout.count()),
                                     std::max(since_saved_.seconds(), 5.0));
  const Stopwatch watch;
  for (int attempt = 0;; ++attempt) {
    secure_folder();
    try {
      if (attempt > 0) on_first_rank(parts_.communicator, [&] { folder_.recover(); });
      return write_model();
    } catch (const SharedError& error) {
      const bool gives_up = watch.seconds() >= patience_s || cancelled();
      if (is_saved() || largest_of_all_ranks(parts_.communicator, gives_up ? 1 : 0) > 0) {
        throw SharedError(error.status(), fmt::format("cannot save the model: {}. {}", error.what(),
                                                      describe_what_is_left()));
      }
      if (attempt == 0) {
        parts_.notify(warning("cannot save the model, and will keep trying for {}: {}",
                              format_duration(patience_s), error.what()));
      }
    }
    std::this_thread::sleep_for(std::min(attempt + 1, 20) * 250ms);
  }
}

void Saver::tidy_up() {
  if (parts_.publisher != nullptr) begin_pruning();
  pruner_.finish();
}

}  // namespace zrun
