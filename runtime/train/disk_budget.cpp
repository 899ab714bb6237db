#include "runtime/train/disk_budget.h"

#include "core/file_operations.h"

namespace zrun {

std::optional<std::string> DiskBudget::shortage(int64_t needed_bytes, std::string_view what) const {
  return space_shortage(store_.files(), saving_.output_dir, needed_bytes, fmt::format("saving {}", what));
}

int64_t DiskBudget::log_bytes(int64_t step) const {
  constexpr int64_t entry_bytes = 700;
  return entry_bytes * (step / plan_.logging_interval());
}

int64_t DiskBudget::places_left(int64_t step) const {
  if (!saving_.save_total_limit) return std::numeric_limits<int64_t>::max();
  const OutputFolder& folder = store_.folder();
  const auto counts = [&](int64_t saved) { return saved <= step && !folder.is_rolling(saved); };
  return *saving_.save_total_limit - std::ranges::count_if(folder.own_checkpoint_steps(), counts);
}

void DiskBudget::check_run(int64_t steps_done, const Notify& notify) const {
  const int64_t places = places_left(steps_done);
  // A run that was stopped has left a checkpoint too many, which will make room for the next.
  if (places < 0) return;
  // With save_strategy: best, every evaluation may bring a checkpoint.
  const int64_t interval =
      saving_.save_strategy == SaveStrategy::best ? plan_.evaluation_interval() : plan_.save_interval();
  const int64_t total = plan_.total_steps();
  const int64_t planned =
      interval > 0 && steps_done < total ? ceil_div(total, interval) - (steps_done / interval) : 0;
  try {
    planned > 0 ? check_checkpoint(steps_done, ModelFollows::yes) : check_model(steps_done);
  } catch (const Error& error) {
    throw InputError("{}{}", error.what(), planned > 0 ? ", or set save_strategy: no" : "");
  }
  const ResultSizes with_logs{sizes_.model_bytes, sizes_.checkpoint_bytes + log_bytes(total / 2)};
  const int64_t most = saves_best_ ? with_logs.most_bytes(planned + 1, std::max<int64_t>(places, 2))
                                   : with_logs.most_bytes(planned, places);
  if (const auto lack = shortage(most, "this run's results")) {
    notify(warning("{}; later checkpoints will fail unless you free some space or {} save_total_limit", *lack,
                   saving_.save_total_limit ? "lower" : "set"));
  }
}

void DiskBudget::check_checkpoint(int64_t step, ModelFollows model_follows) const {
  const int64_t own_bytes = sizes_.checkpoint_bytes + log_bytes(step);
  const auto lack =
      model_follows == ModelFollows::yes && places_left(step) > 0
          ? shortage(own_bytes + sizes_.model_bytes + log_bytes(step), "a checkpoint and the final model")
          : shortage(own_bytes, "a checkpoint");
  if (lack) throw SystemError("{}; free some space", *lack);
}

void DiskBudget::check_rolling_checkpoint(int64_t step, int64_t best_step) const {
  const OutputFolder& folder = store_.folder();
  const bool replaces_one = std::ranges::any_of(folder.own_checkpoint_steps(), [&](int64_t saved) {
    return saved != best_step && folder.is_rolling(saved);
  });
  const int64_t own_bytes = sizes_.checkpoint_bytes + log_bytes(step);
  const auto lack = replaces_one ? shortage(own_bytes, "a checkpoint")
                                 : shortage((2 * own_bytes) + sizes_.model_bytes + log_bytes(step),
                                            "a rolling checkpoint, the next one and the final model");
  if (lack) throw SystemError("{}; free some space, or set max_unsaved_minutes: 0", *lack);
}

void DiskBudget::check_model(int64_t step) const {
  require_space(store_.files(), saving_.output_dir, sizes_.model_bytes + log_bytes(step), "saving the model");
}

}  // namespace zrun
