#pragma once

#include "checkpoint/folder_writer.h"
#include "core/feedback.h"
#include "runtime/session/checkpoints/folder_save.h"
#include "runtime/session/checkpoints/pruner.h"
#include "runtime/session/checkpoints/remote_target.h"
#include "runtime/session/session.h"

namespace zrun {

// Slightly more than a run's results take on disk, without their log.
struct ResultSizes {
  int64_t model_bytes = 0;
  int64_t checkpoint_bytes = 0;

  // The most at any time, if `written` checkpoints are written and `kept` are kept.
  int64_t most_bytes(int64_t written, int64_t kept) const;
};

ResultSizes result_sizes(const Sharding& sharding, const SmallFiles& small_files, bool weights_only);

// Collective. Opens a checkpoint, and has each rank verify its share. Damage at `refused` or a worse place is
// a SharedError, and any other damage is a warning.
std::unique_ptr<SavedState> open_verified(const Path& folder, Verification::Scope scope,
                                          Damage::Place refused, JobControl& job, Feedback& feedback);

// A folder of checkpoints, and the remote places that they are copied to. The trainer and the public classes
// both save and resume through this class, and decide for themselves when to do so.
//
// Calls are collective unless their comment says otherwise, and a failure is a SharedError on every rank.
class CheckpointStore {
 public:
  CheckpointStore(Path folder, JobControl& job, FileSystem& files, Notify notify);

  // Rank 0's holds the claim.
  OutputFolder& folder() { return folder_; }
  FileSystem& files() const { return files_; }

  // Takes the folder for this job, and finishes what a killed job left half done there.
  void claim();
  // Not collective.
  void release_claim() { folder_.change_to(folder_.path()); }
  // Tries a save in miniature, so that a file system which the ranks cannot share is refused early.
  void check_file_system();

  // The steps of the folder's checkpoints. It is rank 0's list, because another host's may be stale.
  std::vector<int64_t> list() const;
  // The newest of these checkpoints that verifies, and that `accept` does not refuse as bad input; or null.
  std::unique_ptr<SavedState> open_newest(const std::vector<int64_t>& steps, Feedback& feedback,
                                          const std::function<void(SavedState&)>& accept) const;

  // Allocates host memory for a copy of the state, so that training never waits for the disk. Not collective.
  void save_from_copy(Session& session) { copy_.emplace(session.state_view()); }

  // Starts to write the session's state in the background. No other save may be under way.
  void begin_save(Session& session, CheckpointRequest request);
  bool is_saving() const { return save_.has_value(); }
  // Call this before the state changes. Returns once this rank's state has been read, and is not collective.
  void release_state() const;
  // The outcome of the save that is under way, once it has ended. With `block`, waits for that.
  std::optional<SaveReport> wait(bool block);

  // Stops the save that is under way, if any. Not collective.
  void abandon_save() { save_.reset(); }

  // Writes the weights to the top of the folder, and waits. Returns where files that were in the way went.
  std::optional<Path> save_model(Session& session, SmallFiles small_files, const std::string& run_id,
                                 EarlierModel earlier);

  // The remaining calls are not collective, and do nothing on other ranks than rank 0.

  // The target must outlive this store.
  void add_target(RemoteTarget& target) { targets_.push_back(&target); }
  // Offers a finished checkpoint to the remote targets.
  void offer(int64_t step, bool is_rolling) const;

  // Starts to delete superseded checkpoints in the background, except those that a target still needs.
  void prune(Retention retention);
  void finish_pruning() { pruner_.finish(); }

 private:
  SaveOrder make_order(Session& session, CheckpointRequest request);

  JobControl& job_;
  FileSystem& files_;
  Notify notify_;
  OutputFolder folder_;
  std::vector<RemoteTarget*> targets_;
  std::optional<ModelFiles> model_files_;
  std::optional<StateCopy> copy_;
  // Last, because their threads use the other members.
  Pruner pruner_;
  std::optional<FolderSave> save_;
};

}  // namespace zrun
