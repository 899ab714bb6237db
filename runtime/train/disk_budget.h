#pragma once

#include "runtime/train/setup/run_setup.h"

namespace zrun {

// Slightly more than a run's results take, without their log.
struct ResultSizes {
  int64_t model_bytes = 0;
  int64_t checkpoint_bytes = 0;

  // The most at any time, if `written` checkpoints are written and `kept` are kept.
  int64_t most_bytes(int64_t written, int64_t kept) const;
};

ResultSizes result_sizes(const BaseModel& model, const Sharding& sharding, bool weights_only);

enum class ModelFollows { no, yes };

// Whether a run's results will fit into output_dir. Each check throws an Error that names the shortfall.
class DiskBudget {
 public:
  DiskBudget(const RunSetup& setup, const Sharding& sharding, FileSystem& files)
      : setup_(setup),
        files_(files),
        sizes_(result_sizes(setup.model, sharding, setup.config.saving.save_only_model)) {}

  // Refuses a run that could not end, and warns of one whose checkpoints will not all fit.
  void check_run(int64_t steps_done, const Notify& notify) const;

  // It must leave room for a model that follows, unless it will push out an older checkpoint.
  void check_checkpoint(int64_t step, ModelFollows model_follows) const;
  // It must also leave room for the checkpoint that will supersede it.
  void check_rolling_checkpoint(int64_t step) const;
  void check_model(int64_t step) const;

 private:
  int64_t log_bytes(int64_t step) const;
  // How many more checkpoints save_total_limit keeps, beside those up to `step`.
  int64_t places_left(int64_t step) const;
  std::optional<std::string> shortfall(int64_t needed_bytes, std::string_view purpose) const;

  const RunSetup& setup_;
  FileSystem& files_;
  ResultSizes sizes_;
};

}  // namespace zrun
