#include "checkpoint/output_folder.h"

#include <charconv>

#include "checkpoint/manifest.h"
#include "checkpoint/model_files.h"

namespace zrun {
namespace {

constexpr std::string_view checkpoint_prefix = "checkpoint-";

constexpr std::string_view staging_prefix = ".zrun-incomplete";
constexpr std::string_view model_written_name = ".zrun-model-written";
constexpr std::string_view model_moving_name = ".zrun-model-moving";

}  // namespace

std::optional<int64_t> step_in_name(std::string_view folder) {
  if (!folder.starts_with(checkpoint_prefix)) return std::nullopt;
  folder.remove_prefix(checkpoint_prefix.size());
  int64_t step = 0;
  const auto [end, error] = std::from_chars(folder.begin(), folder.end(), step);
  return error == std::errc() && end == folder.end() && step >= 0 ? std::optional(step) : std::nullopt;
}

FileLock OutputFolder::lock() {
  files_.make_folders(folder_);
  if (std::optional<FileLock> lock = FileLock::try_for(lock_file())) return std::move(*lock);
  throw InputError("another job is writing to output_dir {}; wait for it, or choose another",
                   folder_.string());
}

Path OutputFolder::checkpoint(int64_t step) const {
  return folder_ / fmt::format("{}{}", checkpoint_prefix, step);
}

std::vector<int64_t> OutputFolder::checkpoint_steps() const {
  std::vector<int64_t> steps;
  for (const std::string& name : files_.list(folder_)) {
    const std::optional<int64_t> step = step_in_name(name);
    if (step && checkpoint(*step).filename() == name) steps.push_back(*step);  // Not "checkpoint-007".
  }
  std::ranges::sort(steps);
  return steps;
}

std::vector<int64_t> OutputFolder::own_checkpoint_steps() const {
  std::vector<int64_t> steps = checkpoint_steps();
  std::erase_if(steps, [&](int64_t step) { return !files_.exists(checkpoint(step) / manifest_name); });
  return steps;
}

std::vector<std::string> OutputFolder::model_files() const {
  std::vector<std::string> names = files_.list(folder_);
  std::erase_if(names, std::not_fn(is_model_file));
  return names;
}

void OutputFolder::recover() {
  move_model_in();
  files_.remove_all(doomed());
  discard_staging();
}

Path OutputFolder::staging(int64_t step) const {
  return folder_ / fmt::format("{}-{}", staging_prefix, step);
}

void OutputFolder::begin_staging(int64_t step) {
  discard_staging();
  files_.make_folders(staging(step));
}

void OutputFolder::discard_staging() {
  for (const std::string& name : files_.list(folder_)) {
    if (name.starts_with(staging_prefix)) files_.remove_all(folder_ / name);
  }
}

void OutputFolder::publish_checkpoint(int64_t step) {
  files_.sync_folder(staging(step));
  files_.rename(staging(step), checkpoint(step));
  try {
    files_.sync_folder(folder_);
  } catch (const Error&) {
    files_.rename(checkpoint(step), staging(step));  // It might not survive, so it must not count.
    throw;
  }
}

void OutputFolder::publish_model(int64_t step) {
  files_.sync_folder(staging(step));
  files_.rename(staging(step), folder_ / model_written_name);
  move_model_in();
}

// A model is several files, so it moves in by steps that recover() can finish. Without its config the folder
// does not load, so that goes first and comes last: old and new weights never mix.
void OutputFolder::move_model_in() {
  const Path moving = folder_ / model_moving_name;
  if (files_.exists(folder_ / model_written_name)) {
    files_.sync_folder(folder_);
    for (const std::string_view name : {config_name, adapter_config_name}) files_.remove_all(folder_ / name);
    for (const std::string& name : model_files()) files_.remove_all(folder_ / name);
    files_.rename(folder_ / model_written_name, moving);
  }
  if (!files_.exists(moving)) return;
  for (const std::string& name : files_.list(moving)) {
    if (!is_config_file(name)) files_.rename(moving / name, folder_ / name);
  }
  files_.sync_folder(folder_);
  for (const std::string& name : files_.list(moving)) files_.rename(moving / name, folder_ / name);
  files_.sync_folder(folder_);
  files_.remove_all(moving);
}

Path OutputFolder::set_aside(std::span<const int64_t> steps) {
  Path subfolder;
  for (int number = 1; subfolder.empty() || files_.exists(subfolder); ++number) {
    subfolder = folder_ / fmt::format("superseded-{}", number);
  }
  files_.make_folders(subfolder);
  for (const int64_t step : steps) files_.rename(checkpoint(step), subfolder / checkpoint(step).filename());
  files_.sync_folder(subfolder);
  files_.sync_folder(folder_);
  return subfolder;
}

void OutputFolder::remove_set_aside(const Path& subfolder) {
  const OutputFolder aside(files_, subfolder);
  for (const int64_t step : aside.own_checkpoint_steps()) remove_checkpoint(aside.checkpoint(step));
  if (files_.list(subfolder).empty()) files_.remove_all(subfolder);
}

// Renamed first, so that neither a kill nor a power loss leaves half a checkpoint under its name.
void OutputFolder::remove_checkpoint(const Path& checkpoint_folder) {
  files_.remove_all(doomed());
  files_.rename(checkpoint_folder, doomed());
  files_.sync_folder(checkpoint_folder.parent_path());
  files_.remove_all(doomed());
}

}  // namespace zrun
