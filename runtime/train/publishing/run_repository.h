#pragma once

#include "hub_upload/pull.h"
#include "runtime/train/publishing/hub_budget.h"
#include "runtime/train/publishing/model_card.h"
#include "runtime/train/publishing/published_files.h"
#include "runtime/train/publishing/publisher.h"

namespace zrun {

constexpr std::string_view run_record_name = "zrun-run.json";

// Says which run a repository holds, and which files are that run's. It is uploaded with each result.
struct RunRecord {
  // Nothing if it is damaged, or from a later release.
  static std::optional<RunRecord> parse(std::string_view text);
  std::string text() const;

  std::string run_id;
  std::set<int64_t> checkpoint_steps;
  int64_t model_step = 0;             // 0 while the top holds no model of this run.
  std::set<std::string> model_files;  // Those at the top that this run's next model replaces.
  std::set<std::string> superseded;   // SHA-256s of large files whose storage may still have to be freed.
};

// The hub_model_id repository, which holds the results of one run. Every call reads its current state, and
// throws an InputError if it holds files that this run may not replace. Not thread-safe.
class RunRepository {
 public:
  // What one upload attempt needs to reach the repository.
  struct Access {
    hub::HubSettings settings;
    hub::UploadRequest target;
    hub::Observer observer;
  };

  RunRepository(const Config& config, PublishedRun run);

  // Checks the repository before step 1, and returns a sentence about the storage that the run will need.
  std::string check(const Access& access);
  bool knows_limit() const { return storage_ && room_on_hub(config_, *storage_); }

  // Both return the address of the upload. send_save returns an empty string if it skips the save because of
  // the Hub's limits on storage or commits.
  std::string send_save(const Access& access, const Path& checkpoint, bool is_last);
  std::string send_model(const Access& access, const std::optional<ModelCard>& card);

 private:
  // The repository's current state, and the changes that the next commit makes besides adding files.
  struct Draft {
    hub::Snapshot now;
    RunRecord record;
    std::set<std::string> removed;
  };

  Draft begin_commit(const Access& access, std::optional<int64_t> checkpoint_step) const;
  bool continues_unrecorded_run(const Access& access, const hub::Snapshot& now) const;
  void require_overwrite(std::string_view contents, std::string_view advice) const;
  void remove_checkpoint(Draft& draft, const std::string& folder, bool frees) const;
  void commit(const Access& access, const Draft& draft, hub::UploadRequest request);
  void commit_checkpoint(const Access& access, Draft draft, const Path& checkpoint, int64_t step);
  int64_t best_step_at(const Path& checkpoint) const;
  // Returns whether it made a commit.
  bool commit_earlier_best(const Access& access, const Draft& draft, const Path& checkpoint, int64_t step);
  void commit_model(const Access& access, Draft draft, const PublishedFiles& files, int64_t step);
  void free_superseded(const Access& access);

  std::optional<int64_t> ask_for_room(const Access& access);
  int64_t saves_after(int64_t step) const;
  bool admits(const Access& access, const Draft& draft, int64_t step, int64_t saves_left);

  const Config& config_;
  PublishedRun run_;
  StorageBudget budget_;
  CommitAllowance commits_;
  std::optional<hub::Storage> storage_;
  std::set<std::string> to_free_;
  std::set<std::string> freed_;
};

}  // namespace zrun
