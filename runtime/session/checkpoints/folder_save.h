#pragma once

#include <atomic>
#include <future>
#include <map>

#include "checkpoint/folder_writer.h"
#include "checkpoint/output_folder.h"
#include "comm/job_control.h"
#include "core/trace.h"

namespace zrun {

struct CheckpointRequest {
  proto::Manifest facts;   // Merged into the manifest: the run's settings and what its log needs.
  SmallFiles small_files;  // Only rank 0's are written.
  bool is_rolling = false;
  // The caller may have edited the bf16 weights since the last update, and the master weights must follow.
  bool may_have_edits = false;
  WholeHashes whole_hashes = WholeHashes::no;
  // Optional. Rank 0 calls it once everything is written, just before the checkpoint gets its name.
  std::function<void()> make_way;
};

// Known on rank 0 only.
struct SaveReport {
  int64_t bytes = 0;
  double disk_seconds = 0;
  std::optional<Path> set_aside_in;  // Where the files went that were in a model's way.
};

struct SaveOrder {
  CheckpointRequest request;  // For a model, it has only the small files.
  int64_t step = 0;
  const ModelFiles* model = nullptr;
  RankState state;
  StateCopy* copy = nullptr;  // Optional.
  // The checkpoint's manifest, without its files. If it is absent, only the model is saved.
  std::optional<proto::Manifest> manifest;
  Trace* trace = nullptr;
  // These apply only to a model.
  std::string run_id;
  EarlierModel earlier_model = EarlierModel::set_aside;
};

// One checkpoint or model that is being written into output_dir. Each rank writes and syncs on a thread of
// its own, and then leaves a receipt. Once another thread of rank 0 has them all, and has found in the folder
// what they list, it publishes the folder, even in mid-step. Only the caller's thread talks to the other
// ranks.
//
// A failure on any rank removes what was written, and is a SharedError on all. That ends the save.
class FolderSave {
 public:
  // Collective.
  FolderSave(JobControl& job, FileSystem& files, OutputFolder& folder, SaveOrder order);
  // Abandons the writing.
  ~FolderSave();

  // Returns once this rank's state may change.
  void await_release() const { released_.wait(); }

  // Collective. Whether the folder is published. With `wait`, it always is.
  bool advance(bool wait);

  // Complete once the folder is published.
  const SaveReport& report() const { return report_; }

 private:
  Path begin_staging();
  Path receipt(int rank) const;
  proto::Manifest verify_parts() const;
  void write(std::promise<void> release);
  bool await_receipts(std::future<bool>& all_written) const;
  void publish();
  void settle(bool all_written);
  bool has_ended_everywhere(std::future<void>& work, bool wait);
  void discard_staging();

  JobControl& job_;
  FileSystem& files_;
  OutputFolder& folder_;
  SaveOrder order_;
  Path staging_;
  FolderWriter writer_;
  Stopwatch since_start_;
  SaveReport report_;
  std::atomic<bool> abandoned_ = false;
  std::future<void> released_;
  // What the ranks have told each other of their writing, until that is known.
  std::optional<std::promise<bool>> all_written_;
  // The last members, because their threads use the others.
  std::future<void> writing_;
  std::future<void> publishing_;
};

}  // namespace zrun
