#pragma once

#include <future>

#include "checkpoint/output_folder.h"
#include "core/text.h"

namespace zrun {

struct Retention {
  int64_t newest_step = 0;
  // The newest step whose weights have given a finite loss and gradient. A run that diverges needs them.
  int64_t proven_step = 0;
  std::optional<int64_t> count;  // Absent to keep all. Rolling checkpoints do not count.
  std::string run_id;            // Checkpoints that record another run are left alone.
  int64_t best_step = 0;         // Always kept, and counts. 0 if there is none.
};

// Deletes superseded checkpoints on a thread of its own. A failure is only a warning.
class Pruner {
 public:
  Pruner(FileSystem& files, OutputFolder& folder, Notify notify)
      : files_(files), folder_(folder), notify_(std::move(notify)) {}

  // Keeps the best checkpoint and the newest ones up to `newest_step`, `count` in all. It also keeps those
  // that are needed, the newest proven one and the newest that can be resumed. If the checkpoint of
  // `newest_step` no longer opens, it keeps all.
  void begin(Retention retention, const std::function<bool(const Path&)>& is_needed);
  void finish();

 private:
  // Returns the folders of the files that were not zrun's.
  std::vector<Path> remove(std::vector<int64_t> steps, const Retention& retention) const;
  std::optional<int64_t> newest_resumable_step(int64_t newest_step) const;
  void try_to(const std::function<void()>& work) const;

  FileSystem& files_;
  OutputFolder& folder_;
  Notify notify_;
  std::future<std::vector<Path>> work_;
};

}  // namespace zrun
