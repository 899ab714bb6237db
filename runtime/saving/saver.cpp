#include "runtime/saving/saver.h"

#include <thread>

#include "runtime/inputs/run_facts.h"
#include "runtime/job.h"
#include "runtime/saving/state_transfer.h"

namespace zrun {
namespace {

proto::Manifest describe_checkpoint(const RunSetup& setup, const TrainingLog& log, const Engine& engine) {
  proto::Manifest manifest = describe_state(engine);
  *manifest.mutable_progress() = log.progress();
  manifest.mutable_progress()->set_next_learning_rate(setup.plan.learning_rate(log.progress().step() + 1));
  manifest.set_weights_only(setup.config.save_only_model);
  manifest.mutable_run()->MergeFrom(describe_run(setup));
  return manifest;
}

}  // namespace

Saver::Saver(Parts parts)
    : parts_(std::move(parts)),
      config_(parts_.setup.config),
      folder_(parts_.files, config_.output_dir),
      model_(parts_.setup.model.parameters.layout.tensors(), config_.trained_type()),
      stream_(parts_.device.make_stream(StreamRole::communication)),
      updated_(parts_.device.make_event()),
      state_(owned_state(parts_.engine, *stream_)),
      budget_(parts_.setup, parts_.engine.sharding(), parts_.files),
      pruner_(parts_.files, folder_, parts_.notify),
      saved_step_(parts_.log.progress().step()),
      saved_updates_(parts_.log.progress().updates()) {
  on_first_rank(parts_.communicator, [&] { budget_.check_run(saved_step_, parts_.notify); });
  on_every_rank(parts_.communicator, [&] {
    try {
      if (config_.save_from_copy) copy_.emplace(state_);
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

void Saver::begin_checkpoint(ModelFollows model_follows) {
  finish();
  // While steps are skipped the state stands still, and more checkpoints of it would only fill the disk.
  if (is_saved()) return;
  const Stopwatch watch;
  try {
    check_space([&] { budget_.check_checkpoint(parts_.log.progress().step(), model_follows); });
    SaveOrder order = make_order();
    order.manifest = describe_checkpoint(parts_.setup, parts_.log, parts_.engine);
    if (copy_) order.copy = &*copy_;
    if (!config_.hub_model_id.empty() && config_.hub_takes_checkpoints) order.whole_hashes = WholeHashes::yes;
    save_.emplace(parts_.communicator, parts_.files, folder_, std::move(order));
    saving_updates_ = parts_.log.progress().updates();
    holds_state_ = true;
    retry_step_ = 0;
    waited_seconds_ = watch.seconds();
  } catch (const SharedError& error) {
    note_failure(parts_.log.progress().step(), error);
  }
}

// The gaps double, so that a disk which stays broken costs little.
void Saver::note_failure(int64_t step, const Error& error) {
  retry_gap_ = std::clamp<int64_t>(2 * retry_gap_, 1, mebi);
  retry_step_ = parts_.log.progress().step() + retry_gap_;
  parts_.notify(fmt::format("warning: saving the checkpoint of step {} failed, and the run goes on: {}", step,
                            error.what()));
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
    retry_gap_ = 0;
    offer_to_hub();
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
  if (parts_.communicator.rank() != 0 || !config_.save_total_limit || proven_step_ < saved_step_) return;
  pruner_.begin(saved_step_, *config_.save_total_limit, [&](const Path& checkpoint) {
    return parts_.publisher != nullptr && parts_.publisher->needs(checkpoint);
  });
}

void Saver::offer_to_hub() const {
  const Path checkpoint = folder_.checkpoint(saved_step_);
  if (parts_.publisher == nullptr || !config_.hub_takes_checkpoints) return;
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

void Saver::step_done(bool was_finite) {
  const int64_t step = parts_.log.progress().step();
  // No step follows the last one, so that is taken on trust.
  if (was_finite) proven_step_ = step == parts_.setup.plan.total_steps() ? step : step - 1;
  advance(false);
  prune();
  if (parts_.setup.plan.saves_after(step) || (retry_step_ > 0 && step >= retry_step_)) {
    begin_checkpoint(ModelFollows::yes);
  }
}

void Saver::finish() {
  advance(true);
  prune();
}

bool Saver::save_now() {
  begin_checkpoint(ModelFollows::no);
  finish();
  return is_saved();
}

void Saver::write_model() {
  check_space([&] { budget_.check_model(parts_.log.progress().step()); });
  FolderSave(parts_.communicator, parts_.files, folder_, make_order()).advance(true);
}

void Saver::save_model(const std::function<bool()>& cancelled) {
  using namespace std::chrono_literals;
  finish();
  // Waiting for longer than the unsaved steps took would cost more than training them again.
  const double patience_s = std::min(static_cast<double>(config_.final_save_timeout.count()),
                                     std::max(since_saved_.seconds(), 5.0));
  const Stopwatch watch;
  for (int attempt = 0;; ++attempt) {
    try {
      if (attempt > 0) on_first_rank(parts_.communicator, [&] { folder_.recover(); });
      return write_model();
    } catch (const SharedError& error) {
      if (is_saved()) {
        throw SharedError(error.status(),
                          fmt::format("cannot save the model: {}. Nothing is lost: the checkpoint of "
                                      "step {} holds it, and loads as it is",
                                      error.what(), saved_step_));
      }
      if (largest_of_all_ranks(parts_.communicator, watch.seconds() >= patience_s || cancelled() ? 1 : 0) >
          0) {
        throw;
      }
      if (attempt == 0) {
        parts_.notify(fmt::format("warning: cannot save the model, and will keep trying for {}: {}",
                                  format_duration(patience_s), error.what()));
      }
    }
    pruner_.finish();
    std::this_thread::sleep_for(std::min(attempt + 1, 20) * 250ms);
  }
}

void Saver::tidy_up() {
  if (parts_.publisher != nullptr) begin_pruning();
  pruner_.finish();
}

}  // namespace zrun
