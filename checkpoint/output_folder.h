#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/file_lock.h"

namespace zrun {

// For "checkpoint-STEP".
std::optional<int64_t> step_in_name(std::string_view folder);

// A run's output_dir. Results are written into a staging folder and then renamed, so nothing there ever looks
// complete when it is not. One rank makes these calls.
class OutputFolder {
 public:
  OutputFolder(FileSystem& files, Path folder) : files_(files), folder_(std::move(folder)) {}

  const Path& path() const { return folder_; }
  Path lock_file() const { return folder_ / ".zrun-lock"; }
  // Makes the folder. Throws an InputError if another job holds it.
  FileLock lock();
  // Each step has a name of its own: an NFS client that remembers the last one would write into a checkpoint.
  Path staging(int64_t step) const;
  Path checkpoint(int64_t step) const;

  // Ascending, and including those of other trainers.
  std::vector<int64_t> checkpoint_steps() const;
  // Those that zrun wrote, which alone it ever deletes.
  std::vector<int64_t> own_checkpoint_steps() const;
  // The files that publishing a model would replace or remove.
  std::vector<std::string> model_files() const;

  // Finishes or undoes what a killed run left half done.
  void recover();
  // The part of that which concerns a model.
  void move_model_in();

  void begin_staging(int64_t step);
  void discard_staging();  // Of any step.
  void publish_checkpoint(int64_t step);
  void publish_model(int64_t step);

  // Moves checkpoints into a new subfolder, and returns that.
  Path set_aside(std::span<const int64_t> steps);
  // Deletes the checkpoints in such a subfolder, and the subfolder if that empties it.
  void remove_set_aside(const Path& subfolder);
  void remove_checkpoint(const Path& checkpoint_folder);

 private:
  Path doomed() const { return folder_ / ".zrun-removing"; }

  FileSystem& files_;
  Path folder_;
};

}  // namespace zrun
