#pragma once

#include <zrun/optimizer.h>

#include <set>

#include "comm/job_control.h"
#include "runtime/session/checkpoints/checkpoint_store.h"
#include "runtime/session/inputs/run_identity.h"

namespace zrun {

// Applies the rules of Optimizer's save, load and resume to a CheckpointStore: which run a checkpoint belongs
// to, and what may be deleted. Calls are collective unless their comment says otherwise.
class LibraryCheckpoints {
 public:
  // A checkpoint that has been verified and fits the session.
  struct Opened {
    std::unique_ptr<SavedState> state;
    CheckpointFiles files;
    Path folder;  // The folder that holds it, by the name that the caller gave, since it may be a link.
  };

  LibraryCheckpoints(Session& session, Notify notify)
      : session_(session), job_(session.hardware().job()), notify_(std::move(notify)) {}
  // Waits for a background save.
  ~LibraryCheckpoints();

  Path save(const Path& folder, const SaveOptions& options);
  // Waits for a background save, and throws its failure.
  void wait();

  // Call this before the state changes.
  void release_state();
  // Makes the next save write its checkpoint, even if it is of the same step as the last. Not collective.
  void mark_unsaved() { saved_.reset(); }
  // Call this when the present weights have given a finite gradient. Not collective.
  void prove_weights();

  // These change nothing, so a refusal leaves the session as it was.
  Opened open(const Path& checkpoint);
  std::optional<Opened> open_newest(const Path& folder);
  void load(const Opened& opened);

  Settings settings;           // What defines the run. Only rank 0's count.
  SmallFiles companion_files;  // These go into every checkpoint.
  // Throws an InputError if the model would give the checkpoint's numbers another meaning.
  std::function<void(const SavedState&)> require_same_model = [](const SavedState& /*checkpoint*/) {};

 private:
  proto::RunFacts describe_run(std::string_view origin = "");
  void set_others_aside(OutputFolder& folder, int64_t step);
  void begin_save(SmallFiles files);
  // Keeps a failure for wait(). Unless wait() is the caller, it also warns of it.
  void finish_save(bool block, bool is_awaited = false);
  void prune();
  void require_fit(SavedState& checkpoint) const;
  std::string changes_since(const SavedState& checkpoint) const;

  Session& session_;
  JobControl& job_;
  Notify notify_;
  std::string run_id_;
  std::set<Path> own_folders_;  // Canonical paths that this run has loaded from or saved to; on rank 0.
  Path checked_folder_;
  std::optional<int64_t> proven_step_;  // See Retention. Until there is one, nothing is deleted.

  // These describe the last save.
  std::optional<std::pair<Path, std::string>>
      saved_;  // Its path and the digest of its files, until a change.
  int64_t newest_step_ = 0;
  int keep_ = 0;  // 0 once nothing is left to delete.
  std::optional<SharedError> failure_;
  std::unique_ptr<CheckpointStore> store_;  // Last, because its threads use the other members.
};

}  // namespace zrun
