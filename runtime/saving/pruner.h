#pragma once

#include <future>

#include "checkpoint/output_folder.h"
#include "core/text.h"

namespace zrun {

// Deletes old checkpoints on a thread of its own. A failure is only a warning.
class Pruner {
 public:
  Pruner(FileSystem& files, OutputFolder& folder, Notify notify)
      : files_(files), folder_(folder), notify_(std::move(notify)) {}

  // Keeps the newest `count` up to `newest_step`, and those that are `needed`. If that newest one no longer
  // opens, it keeps all.
  void begin(int64_t newest_step, int64_t count, const std::function<bool(const Path&)>& needed);
  void finish();

 private:
  void try_to(const std::function<void()>& work) const;

  FileSystem& files_;
  OutputFolder& folder_;
  Notify notify_;
  std::future<void> work_;
};

}  // namespace zrun
