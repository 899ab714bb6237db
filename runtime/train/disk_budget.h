#pragma once

#include "runtime/session/checkpoints/checkpoint_store.h"
#include "runtime/train/setup/run_setup.h"

namespace zrun {

enum class ModelFollows { no, yes };

// Whether a run's results will fit into output_dir. Each check throws an Error that names the shortfall.
class DiskBudget {
 public:
  DiskBudget(const RunSetup& setup, const Sharding& sharding, CheckpointStore& store)
      : saving_(setup.config.saving),
        saves_best_(setup.config.saves_best()),
        plan_(setup.plan()),
        store_(store),
        sizes_(result_sizes(sharding, setup.model.companion_files, saving_.save_only_model)) {}

  // Refuses a run that could not finish, and warns of one whose checkpoints will not all fit.
  void check_run(int64_t steps_done, const Notify& notify) const;

  // A checkpoint must leave room for a model that follows, unless it will push out an older checkpoint.
  void check_checkpoint(int64_t step, ModelFollows model_follows) const;
  // A rolling checkpoint must also leave room for the checkpoint that will supersede it. The best one stays.
  void check_rolling_checkpoint(int64_t step, int64_t best_step) const;
  void check_model(int64_t step) const;

 private:
  std::optional<std::string> shortage(int64_t needed_bytes, std::string_view what) const;
  int64_t log_bytes(int64_t step) const;
  // How many more checkpoints save_total_limit keeps, beside those up to `step`.
  int64_t places_left(int64_t step) const;

  const SavingSection& saving_;
  bool saves_best_;
  const StepPlan& plan_;
  CheckpointStore& store_;
  ResultSizes sizes_;
};

}  // namespace zrun
