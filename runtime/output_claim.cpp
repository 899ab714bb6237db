#include "runtime/output_claim.h"

namespace zrun {
namespace {

bool same_folder(const Path& a, const Path& b) {
  std::error_code missing;
  return std::filesystem::equivalent(a, b, missing);
}

std::optional<int64_t> step_of(const OutputFolder& folder, const Path& checkpoint) {
  for (const int64_t step : folder.checkpoint_steps()) {
    if (same_folder(checkpoint, folder.checkpoint(step))) return step;
  }
  return std::nullopt;
}

FileLock lock_folder(const OutputFolder& folder, FileSystem& files) {
  files.make_folders(folder.path());
  if (std::optional<FileLock> lock = FileLock::try_for(folder.lock_file())) return std::move(*lock);
  throw InputError("another job is writing to output_dir {}; wait for it, or choose another",
                   folder.path().string());
}

}  // namespace

OutputClaim::OutputClaim(const Config& config, FileSystem& files)
    : config_(config), folder_(files, config.output_dir), lock_(lock_folder(folder_, files)) {
  folder_.recover();
  if (config.resume_from_checkpoint) resumed_step_ = step_of(folder_, *config.resume_from_checkpoint);
  if (same_folder(config.base_model, folder_.path()) || step_of(folder_, config.base_model)) {
    throw InputError(
        "output_dir {} holds base_model, which the run could replace; choose another folder for one of them",
        folder_.path().string());
  }
  if (!config.overwrite_output_dir && !resumed_step_) refuse_to_overwrite();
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
  std::vector<int64_t> steps = folder_.checkpoint_steps();
  if (resumed_step_) std::erase_if(steps, [&](int64_t step) { return step <= resumed_step_; });
  if (steps.empty()) return;
  set_aside_ = folder_.set_aside(steps);
  notify(fmt::format("note: moved {} of an earlier run into {}{}",
                     format_count(std::ssize(steps), "checkpoint"), set_aside_->string(),
                     config_.overwrite_output_dir ? ", until this run has finished" : ""));
}

void OutputClaim::finish(const Notify& notify) {
  if (!set_aside_ || !config_.overwrite_output_dir) return;
  folder_.remove_set_aside(*set_aside_);
  notify(fmt::format("note: deleted zrun's checkpoints in {}", set_aside_->string()));
}

}  // namespace zrun
