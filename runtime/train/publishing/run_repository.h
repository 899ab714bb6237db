#pragma once

#include "hub_upload/snapshot.h"
#include "runtime/train/publishing/hub_budget.h"
#include "runtime/train/publishing/model_card.h"
#include "runtime/train/publishing/published_files.h"
#include "runtime/train/publishing/publisher.h"
#include "runtime/train/publishing/run_record.h"

namespace zrun {

// The repository of hub_model_id, which holds the results of one run. Each call looks at it anew, and throws
// an InputError if it holds what this run may not replace. One thread at a time may call it.
class RunRepository {
 public:
  // Of one attempt.
  struct Access {
    hub::HubSettings settings;
    hub::UploadRequest target;
    hub::Observer observer;
  };

  RunRepository(const Config& config, PublishedRun run);

  // Before step 1. Returns the forecast of its storage.
  std::string check(const Access& access);
  bool knows_limit() const { return storage_ && room_on_hub(config_, *storage_); }

  // These return the address of the result. The first returns nothing if the Hub's limits leave the save out.
  std::string send_save(const Access& access, const Path& checkpoint, bool is_last);
  std::string send_model(const Access& access, const std::optional<ModelCard>& card);

 private:
  // The repository now, and the changes that the next commit makes beside adding a result.
  struct Draft {
    hub::Snapshot now;
    RunRecord record;
    std::set<std::string> removed;
  };

  Draft begin_commit(const Access& access, std::optional<int64_t> checkpoint_step) const;
  bool continues_unrecorded_run(const Access& access, const hub::Snapshot& now) const;
  void require_overwrite(std::string_view obstacle, std::string_view other_way) const;
  void remove_checkpoint(Draft& draft, const std::string& folder, bool frees) const;
  void commit(const Access& access, const Draft& draft, hub::UploadRequest request);
  void commit_checkpoint(const Access& access, Draft draft, const Path& checkpoint, int64_t step);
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
