#include "checkpoint/output_folder.h"

#include <charconv>
#include <optional>

#include "checkpoint/model_files.h"

namespace zrun {
namespace {

constexpr std::string_view checkpoint_prefix = "checkpoint-";
constexpr std::string_view replaced_prefix = ".zrun-replaced-";
constexpr std::string_view model_written_name = ".zrun-model-written";
constexpr std::string_view model_moving_name = ".zrun-model-moving";
constexpr std::string_view config_name = "config.json";

std::optional<int64_t> step_in(std::string_view name, std::string_view prefix) {
  if (!name.starts_with(prefix)) return std::nullopt;
  name.remove_prefix(prefix.size());
  int64_t step = 0;
  std::from_chars(name.data(), name.data() + name.size(), step);
  return std::to_string(step) == name ? std::optional(step) : std::nullopt;
}

}  // namespace

Path OutputFolder::checkpoint(int64_t step) const {
  return folder_ / fmt::format("{}{}", checkpoint_prefix, step);
}
Path OutputFolder::replaced(int64_t step) const {
  return folder_ / fmt::format("{}{}", replaced_prefix, step);
}

std::vector<int64_t> OutputFolder::checkpoint_steps() const {
  std::vector<int64_t> steps;
  for (const std::string& name : files_.list(folder_)) {
    if (const std::optional<int64_t> step = step_in(name, checkpoint_prefix)) steps.push_back(*step);
  }
  std::ranges::sort(steps);
  return steps;
}

bool OutputFolder::holds_model() const { return std::ranges::any_of(files_.list(folder_), is_weights_file); }

void OutputFolder::recover() {
  for (const std::string& name : files_.list(folder_)) {
    const std::optional<int64_t> step = step_in(name, replaced_prefix);
    if (!step) continue;
    if (files_.exists(checkpoint(*step))) {
      files_.remove_all(replaced(*step));
    } else {
      files_.rename(replaced(*step), checkpoint(*step));
    }
  }
  move_model_in();
  files_.remove_all(doomed());
  discard_staging();
}

void OutputFolder::begin_staging() {
  discard_staging();
  files_.make_folders(staging());
}

void OutputFolder::discard_staging() { files_.remove_all(staging()); }

void OutputFolder::publish_checkpoint(int64_t step) {
  files_.sync_folder(staging());
  // A folder cannot be renamed over another. If the process dies in between, recover() puts the old one back.
  if (files_.exists(checkpoint(step))) files_.rename(checkpoint(step), replaced(step));
  files_.rename(staging(), checkpoint(step));
  files_.sync_folder(folder_);
  files_.remove_all(replaced(step));
}

void OutputFolder::publish_model() {
  files_.sync_folder(staging());
  files_.rename(staging(), folder_ / model_written_name);
  move_model_in();
}

// A model is several files, so it moves in by steps that recover() can finish. Without config.json the folder
// does not load, so that goes first and comes last: old and new weights never mix.
void OutputFolder::move_model_in() {
  const Path moving = folder_ / model_moving_name;
  if (files_.exists(folder_ / model_written_name)) {
    files_.sync_folder(folder_);
    files_.remove_all(folder_ / config_name);
    for (const std::string& name : files_.list(folder_)) {
      if (is_weights_file(name)) files_.remove_all(folder_ / name);
    }
    files_.rename(folder_ / model_written_name, moving);
  }
  if (!files_.exists(moving)) return;
  for (const std::string& name : files_.list(moving)) {
    if (name != config_name) files_.rename(moving / name, folder_ / name);
  }
  files_.sync_folder(folder_);
  if (files_.exists(moving / config_name)) files_.rename(moving / config_name, folder_ / config_name);
  files_.sync_folder(folder_);
  files_.remove_all(moving);
}

void OutputFolder::keep_checkpoints(int64_t count, int64_t step) {
  std::vector<int64_t> steps = checkpoint_steps();
  std::erase_if(steps, [&](int64_t other) { return other > step; });
  for (int64_t i = 0; i + count < std::ssize(steps); ++i) remove_checkpoint(steps[i]);
}

// Renamed first, so that a kill cannot leave half a checkpoint under its name.
void OutputFolder::remove_checkpoint(int64_t step) {
  files_.remove_all(doomed());
  files_.rename(checkpoint(step), doomed());
  files_.remove_all(doomed());
}

}  // namespace zrun
