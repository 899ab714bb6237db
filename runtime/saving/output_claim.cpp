#include "runtime/saving/output_claim.h"

#include <random>

#include "core/file_operations.h"
#include "runtime/job.h"

namespace zrun {
namespace {

std::optional<int64_t> step_of(const OutputFolder& folder, const Path& checkpoint) {
  for (const int64_t step : folder.checkpoint_steps()) {
    if (is_same_folder(checkpoint, folder.checkpoint(step))) return step;
  }
  return std::nullopt;
}

}  // namespace

OutputClaim::OutputClaim(const Config& config, Communicator& communicator, FileSystem& files)
    : config_(config), communicator_(communicator), files_(files), folder_(files, config.output_dir) {
  // Named afresh, so that what a killed job left on another host's own disk cannot pass for it.
  const int64_t mark = std::stoll(communicator_.exchange(std::to_string(std::random_device()())).front());
  const Path probe = folder_.staging(mark) / "probe";
  on_first_rank(communicator_, [&] {
    try {
      take_folder();
      folder_.begin_staging(mark);
      write_file(files_, probe, "zrun");
    } catch (const SystemError& error) {
      throw InputError("output_dir is not usable: {}", error.what());
    }
  });
  const std::string blind = first_complaint(
      communicator_, files_.exists(probe) ? ""
                                          : fmt::format("it does not see output_dir {}; put that on a file "
                                                        "system that all hosts share",
                                                        folder_.path().string()));
  on_first_rank(communicator_, [&] { folder_.discard_staging(); });
  if (!blind.empty()) throw SharedError(ExitStatus::bad_input, blind);
}

void OutputClaim::take_folder() {
  lock_.emplace(folder_.lock());
  folder_.recover();
  if (is_same_folder(config_.base_model, folder_.path()) || step_of(folder_, config_.base_model)) {
    throw InputError(
        "output_dir {} holds base_model, which the run could replace; choose another folder for one of them",
        folder_.path().string());
  }
  if (const auto& adapter = config_.lora.model_dir;
      adapter && (is_same_folder(*adapter, folder_.path()) || step_of(folder_, *adapter))) {
    throw InputError(
        "output_dir {} holds lora_model_dir, which the run could replace; choose another output_dir",
        folder_.path().string());
  }
}

void OutputClaim::continue_from(const std::optional<Path>& checkpoint) {
  on_first_rank(communicator_, [&] {
    // DeepSpeed's files may be named by a folder inside the checkpoint.
    std::optional<int64_t> step = checkpoint ? step_of(folder_, *checkpoint) : std::nullopt;
    if (checkpoint && !step) step = step_of(folder_, *checkpoint / "..");
    if (step) {
      own_steps_ = {0, *step + 1};
    } else if (!config_.overwrite_output_dir) {
      refuse_to_overwrite();
    }
  });
}

void OutputClaim::spare(const Path& checkpoint) {
  on_first_rank(communicator_, [&] {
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

void OutputClaim::make_way(const Notify& notify) {
  on_first_rank(communicator_, [&] {
    std::vector<int64_t> steps = folder_.checkpoint_steps();
    std::erase_if(steps, [&](int64_t step) { return step >= own_steps_.begin && step < own_steps_.end; });
    if (steps.empty()) return;
    set_aside_ = folder_.set_aside(steps);
    notify(fmt::format("note: moved {} of an earlier run into {}{}",
                       format_count(std::ssize(steps), "checkpoint"), set_aside_->string(),
                       deletes_set_aside() ? ", until this run has finished" : ""));
  });
}

void OutputClaim::finish(const Notify& notify) {
  if (!set_aside_ || !deletes_set_aside()) return;
  try {
    folder_.remove_set_aside(*set_aside_);
    notify(fmt::format("note: deleted zrun's checkpoints in {}", set_aside_->string()));
  } catch (const Error& error) {
    notify(fmt::format("warning: an earlier run's checkpoints were not deleted: {}", error.what()));
  }
}

}  // namespace zrun
