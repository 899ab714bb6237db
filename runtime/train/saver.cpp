#include "runtime/train/saver.h"

#include <thread>

#include "comm/every_rank.h"
#include "runtime/train/evaluation/best_model.h"
#include "runtime/train/setup/run_facts.h"

namespace zrun {

Saver::Saver(const RunSetup& setup, TrainingLog& log, Session& session, CheckpointStore& store,
             OutputClaim& claim, Notify notify)
    : setup_(setup),
      saving_(setup.config.saving),
      log_(log),
      session_(session),
      job_(session.hardware().job()),
      store_(store),
      claim_(claim),
      notify_(std::move(notify)),
      facts_(make_on_every_rank(job_, [&] { return describe_run(setup); })),
      budget_(setup, session.engine().sharding(), store),
      saved_step_(session.steps()),
      saved_updates_(log.progress().updates()),
      saved_best_(log.progress().best()) {
  if (setup.source.checkpoint) saved_in_ = setup.source.checkpoint->folder();
  on_first_rank(job_, [&] {
    budget_.check_run(saved_step_, notify_);
    try {
      if (saving_.keeps_rolling_checkpoint()) {
        budget_.check_rolling_checkpoint(saved_step_, saved_best_.step());
      }
    } catch (const SystemError& error) {
      notify_(note("more than {:g} minutes of training may be unsaved, because {}",
                   saving_.max_unsaved_minutes, error.what()));
    }
  });
  on_every_rank(job_, [&] {
    try {
      if (saving_.save_from_copy) store_.save_from_copy(session_);
    } catch (const std::bad_alloc&) {
      throw SystemError("out of host memory for a second copy of the state; set save_from_copy: false");
    }
  });
}

SmallFiles Saver::small_files() const {
  if (job_.rank() != 0) return {};
  SmallFiles files = setup_.model.companion_files;
  files[std::string(trainer_state_name)] = log_.trainer_state();
  return files;
}

void Saver::check_space(const std::function<void()>& check) {
  on_first_rank(job_, [&] {
    try {
      check();
    } catch (const Error&) {
      begin_pruning();
      store_.finish_pruning();
      store_.folder().discard_staging();
      check();
    }
  });
}

void Saver::secure_folder() {
  store_.finish_pruning();
  OutputClaim::Status status = OutputClaim::Status::held;
  try {
    status = claim_.secure(facts_.run_id(), saved_step_);
  } catch (const SharedError&) {
    return;  // The disk is failing, which the save that follows will report.
  }
  if (status == OutputClaim::Status::held) return;
  const OutputFolder& folder = store_.folder();
  saved_in_.reset();
  if (status == OutputClaim::Status::renewed) {
    const auto is_there = [&] { return store_.files().exists(folder.checkpoint(saved_step_)) ? "yes" : ""; };
    if (!text_from_first_rank(job_, is_there).empty()) saved_in_ = folder.checkpoint(saved_step_);
    return notify_(
        note("output_dir {} was moved or deleted, so the run has claimed it again", folder.path().string()));
  }
  is_displaced_ = true;
  start_writing(Occasion::stop);
  advance(true);
  const std::string how_to_resume = fmt::format(
      "; resume with --output_dir={} --auto_resume_from_checkpoints=true", folder.path().string());
  throw SharedError(ExitStatus::failed, "another job has taken output_dir {}, so this one has stopped. {}{}",
                    saving_.output_dir.string(), describe_what_is_left(), is_saved() ? how_to_resume : "");
}

void Saver::begin_checkpoint(Occasion occasion) {
  finish();
  secure_folder();
  // While steps are skipped the state does not change, and more checkpoints of it would only fill the disk.
  if (!is_saved() || (is_at_best() && saved_step_ != session_.steps())) start_writing(occasion);
}

void Saver::start_writing(Occasion occasion) {
  const int64_t step = session_.steps();
  occasion_ = occasion;
  since_last_try_ = {};
  try {
    check_space([&] {
      if (is_displaced_) return;  // The budget is about output_dir.
      if (occasion == Occasion::rolling) return budget_.check_rolling_checkpoint(step, saved_best_.step());
      budget_.check_checkpoint(step, occasion == Occasion::stop ? ModelFollows::no : ModelFollows::yes);
    });
    CheckpointRequest request{.small_files = small_files(), .is_rolling = is_rolling()};
    *request.facts.mutable_run() = facts_;
    *request.facts.mutable_progress() = log_.progress();
    request.facts.mutable_progress()->set_next_learning_rate(setup_.plan().learning_rate(step + 1));
    // The optimizer state does not belong to weights that were loaded from an earlier step.
    request.facts.set_weights_only(saving_.save_only_model || has_loaded_best_);
    if (setup_.config.publishing.publishes_saves()) request.whole_hashes = WholeHashes::yes;
    store_.begin_save(session_, std::move(request));
    saving_step_ = step;
    saving_updates_ = log_.progress().updates();
    saving_best_ = is_at_best() ? std::optional(log_.progress().best()) : std::nullopt;
    holds_state_ = true;
    if (!is_rolling()) retry_step_ = 0;
    waited_seconds_ = since_last_try_.seconds();
  } catch (const SharedError& error) {
    note_failure(step, error);
  }
}

// Work is safe only once its checkpoint is written, so the save begins early by the time that it will take.
bool Saver::is_overdue(double step_seconds) const {
  if (store_.is_saving() || !saving_.keeps_rolling_checkpoint()) return false;
  const double limit = 60 * saving_.max_unsaved_minutes;
  if (last_try_failed_) return since_last_try_.seconds() >= limit / 4;
  const double writing = std::min(1.5 * last_save_seconds_.value_or(limit / 8), limit / 2);
  return since_last_try_.seconds() + step_seconds + writing >= limit;
}

std::string Saver::describe_what_is_left() const {
  if (!saved_in_) return "The run has no checkpoint, so its training is lost";
  if (saving_.save_only_model) {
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

// Retries back off, so that a disk which stays broken costs little. Rolling checkpoints retry by the clock.
void Saver::note_failure(int64_t step, const Error& error) {
  last_try_failed_ = true;
  if (!is_rolling()) {
    retry_gap_ = std::clamp<int64_t>(2 * retry_gap_, 1, mebi);
    retry_step_ = session_.steps() + retry_gap_;
  }
  notify_(warning("saving the checkpoint of step {} failed{}: {}", step,
                  occasion_ == Occasion::stop ? "" : ", but training continues", error.what()));
  give_up_best(step);
}

// The weights of a best evaluation that could not be saved are gone with the next step.
void Saver::give_up_best(int64_t unsaved_step) {
  const proto::BestEvaluation& lost = log_.progress().best();
  if (lost.step() != unsaved_step || lost.step() == saved_best_.step()) return;
  if (is_at_best() && (has_taken_last_step_ || occasion_ == Occasion::stop)) return;
  proto::BestEvaluation best = saved_best_;
  best.set_later_evaluations(lost.later_evaluations());
  const bool has_better_unsaved = lost.unsaved_step() > 0;
  best.set_unsaved_step(has_better_unsaved ? lost.unsaved_step() : lost.step());
  best.set_unsaved_metric(has_better_unsaved ? lost.unsaved_metric() : lost.metric());
  log_.set_best(best);
  notify_(warning("step {} had the best evaluation, but it cannot be the best model without its checkpoint",
                  unsaved_step));
}

void Saver::advance(bool block) {
  const Stopwatch watch;
  try {
    const std::optional<SaveReport> report = store_.wait(block);
    waited_seconds_ += watch.seconds();
    if (!report) return;
    saved_in_ = store_.folder().checkpoint(saving_step_);
    notify_(fmt::format("saved {} ({} in {:.2f} s; training waited {:.2f} s)", saved_in_->string(),
                        format_bytes(report->bytes), report->disk_seconds, waited_seconds_));
    saved_step_ = saving_step_;
    saved_updates_ = saving_updates_;
    if (saving_best_) saved_best_ = *saving_best_;
    since_saved_ = {};
    last_save_seconds_ = since_last_try_.seconds();
    last_try_failed_ = false;
    retry_gap_ = 0;
    if (!is_displaced_) store_.offer(saved_step_, is_rolling());
  } catch (const SharedError& error) {
    note_failure(saving_step_, error);
  }
  holds_state_ = false;
}

void Saver::prune_once_for_each_save() {
  if (proven_step_ >= saved_step_ && std::exchange(pruned_for_step_, saved_step_) != saved_step_) {
    begin_pruning();
  }
}

void Saver::begin_pruning() {
  if (proven_step_ < saved_step_) return;
  store_.prune({saved_step_, proven_step_, saving_.save_total_limit, facts_.run_id(), saved_best_.step()});
}

// All ranks wait here for the slowest disk, rather than in a collective that has a timeout.
void Saver::release_state() {
  if (!std::exchange(holds_state_, false)) return;
  const TracedScope traced(session_.engine().streams().trace,
                           {Lane::host, "wait for checkpoint", saving_step_});
  const Stopwatch watch;
  store_.release_state();
  waited_seconds_ += watch.seconds();
  advance(false);
}

void Saver::step_done(bool is_last) {
  const proto::Progress& progress = log_.progress();
  const int64_t step = progress.step();
  has_taken_last_step_ = is_last;
  // A step tests the weights from before its update. The weights after the last step have been checked too.
  if (progress.skips_in_a_row() == 0 && progress.high_losses_in_a_row() == 0) {
    proven_step_ = is_last ? step : step - 1;
  }
  advance(false);
  prune_once_for_each_save();
  const StepPlan& plan = setup_.plan();
  if (plan.saves_after(step) || (is_last && plan.saves_checkpoints()) ||
      (step == 1 && saving_.save_first_step) || (retry_step_ > 0 && step >= retry_step_)) {
    begin_checkpoint(Occasion::scheduled);
  } else if (is_at_best() && plan.saves_checkpoints()) {
    begin_checkpoint(saving_.save_strategy == SaveStrategy::best ? Occasion::scheduled : Occasion::best);
  }
}

void Saver::finish() {
  advance(true);
  prune_once_for_each_save();
}

bool Saver::save_now() {
  begin_checkpoint(Occasion::stop);
  finish();
  // A rolling checkpoint of this step is the job's last, so every target must take it.
  if (is_rolling()) store_.offer(saved_step_, false);
  return is_saved();
}

void Saver::load_best_weights() {
  finish();
  const proto::BestEvaluation& best = log_.progress().best();
  if (is_at_best()) return;
  const auto failure = [&](std::string_view cause) {
    return SharedError(ExitStatus::failed, "cannot save the best model: {}. {}", cause,
                       describe_what_is_left());
  };
  const auto fail = [&](const std::string& cause) {
    if (!is_saved()) save_now();
    throw failure(cause);
  };
  if (best.step() == 0) {
    return fail("no evaluation has both a finite result and a checkpoint; check the warnings above");
  }
  secure_folder();
  const std::optional<Path> folder = find_best_checkpoint(saving_, best, store_, job_);
  if (!folder) {
    return fail(fmt::format("{} is missing; restore it, or resume from a checkpoint before that step",
                            store_.folder().checkpoint(best.step()).string()));
  }
  try {
    Feedback feedback(notify_);
    const std::unique_ptr<SavedState> checkpoint = open_verified(
        *folder, Verification::Scope::what_reading_leaves, Damage::Place::state, job_, feedback);
    has_loaded_best_ = true;
    session_.load_trained_weights(*checkpoint);
  } catch (const SharedError& error) {
    throw failure(error.what());
  }
}

void Saver::write_model() {
  check_space([&] { budget_.check_model(session_.steps()); });
  const EarlierModel earlier =
      job_.rank() == 0 ? claim_.fate_of_earlier_model(facts_.run_id()) : EarlierModel::set_aside;
  if (const std::optional<Path> folder =
          store_.save_model(session_, small_files(), facts_.run_id(), earlier)) {
    notify_(note("moved earlier files that this model does not supersede into {}", folder->string()));
  }
}

void Saver::save_model(const std::function<bool()>& cancelled) {
  using namespace std::chrono_literals;
  finish();
  // Waiting for longer than the unsaved steps took would cost more than training them again.
  const double timeout_s = std::min(static_cast<double>(saving_.final_save_timeout.count()),
                                    std::max(since_saved_.seconds(), 5.0));
  const Stopwatch watch;
  for (int attempt = 0;; ++attempt) {
    secure_folder();
    try {
      if (attempt > 0) on_first_rank(job_, [&] { store_.folder().recover(); });
      return write_model();
    } catch (const SharedError& error) {
      const bool gives_up = watch.seconds() >= timeout_s || cancelled();
      if (is_saved() || largest_of_all_ranks(job_, gives_up ? 1 : 0) > 0) {
        throw SharedError(error.status(), "cannot save the model: {}. {}", error.what(),
                          describe_what_is_left());
      }
      if (attempt == 0) {
        notify_(warning("cannot save the model, and will keep trying for {}: {}", format_duration(timeout_s),
                        error.what()));
      }
    }
    std::this_thread::sleep_for(std::min(attempt + 1, 20) * 250ms);
  }
}

void Saver::prune_after_uploads() {
  if (!setup_.config.publishing.hub_model_id.empty()) begin_pruning();
  store_.finish_pruning();
}

}  // namespace zrun
