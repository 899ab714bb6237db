#pragma once

#include <vector>

#include "core/file_system.h"

namespace zrun {

// A run's output_dir. Results are written into a staging folder and then renamed, so nothing there ever looks
// complete when it is not. One rank makes these calls.
class OutputFolder {
 public:
  OutputFolder(FileSystem& files, Path folder) : files_(files), folder_(std::move(folder)) {}

  const Path& path() const { return folder_; }
  Path staging() const { return folder_ / ".zrun-incomplete"; }
  Path checkpoint(int64_t step) const;

  // Ascending.
  std::vector<int64_t> checkpoint_steps() const;
  bool holds_model() const;

  // Finishes or undoes what a killed run left half done.
  void recover();

  void begin_staging();
  void discard_staging();
  void publish_checkpoint(int64_t step);
  void publish_model();

  // Keeps the newest `count` checkpoints up to `step`. Later ones are another run's future, and stay.
  void keep_checkpoints(int64_t count, int64_t step);
  void remove_checkpoint(int64_t step);

 private:
  void move_model_in();
  Path replaced(int64_t step) const;
  Path doomed() const { return folder_ / ".zrun-removing"; }

  FileSystem& files_;
  Path folder_;
};

}  // namespace zrun
