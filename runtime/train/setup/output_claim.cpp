#include "runtime/train/setup/output_claim.h"

#include "checkpoint/manifest.h"
#include "comm/every_rank.h"
#include "core/file_operations.h"

namespace zrun {
namespace {

std::optional<int64_t> step_of(const OutputFolder& folder, const Path& checkpoint) {
  for (const int64_t step : folder.checkpoint_steps()) {
    if (is_same_folder(checkpoint, folder.checkpoint(step))) return step;
  }
  return std::nullopt;
}

}  // namespace

OutputClaim::OutputClaim(const Config& config, CheckpointStore& store, JobControl& job, Notify notify)
    : saving_(config.saving),
      job_(job),
      files_(store.files()),
      notify_(std::move(notify)),
      folder_(store.folder()) {
  try {
    store.claim();
  } catch (const SharedError& error) {
    if (error.status() == ExitStatus::bad_input) throw;
    throw SharedError(ExitStatus::bad_input, "output_dir is not usable: {}", error.what());
  }
  on_first_rank(job_, [&] { refuse_inputs_in_folder(config); });
  store.check_file_system();
}

void OutputClaim::refuse_inputs_in_folder(const Config& config) const {
  if (is_same_folder(config.model.base_model, folder_.path()) || step_of(folder_, config.model.base_model)) {
    throw InputError(
        "output_dir {} holds base_model, which the run could replace; choose another folder for one of them",
        folder_.path().string());
  }
  if (const auto& adapter = config.adapter.model_dir;
      adapter && (is_same_folder(*adapter, folder_.path()) || step_of(folder_, *adapter))) {
    throw InputError(
        "output_dir {} holds lora_model_dir, which the run could replace; choose another output_dir",
        folder_.path().string());
  }
}

void OutputClaim::continue_from(const std::optional<Path>& checkpoint) {
  on_first_rank(job_, [&] {
    // DeepSpeed's files may be named by a folder inside the checkpoint.
    std::optional<int64_t> step = checkpoint ? step_of(folder_, *checkpoint) : std::nullopt;
    if (checkpoint && !step) step = step_of(folder_, *checkpoint / "..");
    if (step) {
      own_steps_ = {0, *step + 1};
    } else if (!saving_.overwrite_output_dir) {
      refuse_to_overwrite();
    }
  });
}

void OutputClaim::spare(const Path& checkpoint) {
  on_first_rank(job_, [&] {
    if (const std::optional<int64_t> step = step_of(folder_, checkpoint)) own_steps_ = {*step, *step + 1};
  });
}

void OutputClaim::refuse_to_overwrite() const {
  std::vector<std::string> names = folder_.model_files();
  for (const int64_t step : folder_.checkpoint_steps()) names.push_back(folder_.checkpoint(step).filename());
  if (names.empty()) return;
  const std::vector<int64_t> own = folder_.own_checkpoint_steps();
  const std::string resume = own.empty() ? ""
                                         : fmt::format("continue with --resume_from_checkpoint={}, ",
                                                       folder_.checkpoint(own.back()).string());
  throw InputError(
      "output_dir {} already holds {}; {}choose another folder, or replace its results with "
      "--overwrite_output_dir=true",
      folder_.path().string(), names.back(), resume);
}

void OutputClaim::make_way(bool has_steps_left) {
  on_first_rank(job_, [&] {
    if (has_steps_left && !folder_.model_files().empty()) {
      folder_.mark_model_outdated(folder_.model_record().value_or(ModelRecord{}).step >= own_steps_.end);
    }
    std::vector<int64_t> steps = folder_.checkpoint_steps();
    std::erase_if(steps, [&](int64_t step) { return step >= own_steps_.begin && step < own_steps_.end; });
    if (steps.empty()) return;
    set_aside_ = folder_.set_aside(steps);
    notify_(note("moved {} of an earlier run into {}{}", format_count(std::ssize(steps), "checkpoint"),
                 set_aside_->string(), deletes_set_aside() ? ", until this run has finished" : ""));
  });
}

EarlierModel OutputClaim::fate_of_earlier_model(const std::string& run_id) const {
  const std::optional<ModelRecord> earlier = folder_.model_record();
  const bool is_own_past =
      earlier && earlier->run_id == run_id && earlier->step < own_steps_.end && !folder_.is_model_ahead();
  return is_own_past || deletes_set_aside() ? EarlierModel::replaced : EarlierModel::set_aside;
}

// If only the claim's own files were deleted, this run's checkpoints are still there.
bool OutputClaim::has_no_other_results(const std::string& run_id, int64_t saved_step) const {
  const std::vector<int64_t> steps = folder_.checkpoint_steps();
  if (steps.empty()) return folder_.model_files().empty();
  try {
    return steps.back() == saved_step &&
           read_manifest(files_, folder_.checkpoint(saved_step)).run().run_id() == run_id;
  } catch (const InputError&) {
    return false;
  }
}

void OutputClaim::claim_folder_beside() {
  const std::string taken = std::filesystem::canonical(folder_.path());
  for (int number = 1;; ++number) {
    folder_.change_to(fmt::format("{}-displaced-{}", taken, number));
    if (!files_.exists(folder_.path()) && folder_.try_to_claim()) return;
  }
}

OutputClaim::Status OutputClaim::secure(const std::string& run_id, int64_t saved_step) {
  const std::string place = text_from_first_rank(job_, [&]() -> std::string {
    if (folder_.holds_claim()) return "";
    set_aside_.reset();
    if (!folder_.try_to_claim(notify_) || !has_no_other_results(run_id, saved_step)) claim_folder_beside();
    return folder_.path() == saving_.output_dir ? "." : folder_.path();
  });
  if (place.empty()) return Status::held;
  if (place == ".") return Status::renewed;
  if (job_.rank() > 0) folder_.change_to(place);
  return Status::displaced;
}

void OutputClaim::finish() {
  if (!set_aside_ || !deletes_set_aside()) return;
  try {
    folder_.remove_set_aside(*set_aside_);
    notify_(note("deleted zrun's checkpoints in {}", set_aside_->string()));
  } catch (const Error& error) {
    notify_(warning("an earlier run's checkpoints were not deleted: {}", error.what()));
  }
}

}  // namespace zrun
