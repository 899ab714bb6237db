#include "runtime/train/disk_budget.h"

#include "checkpoint/model_files.h"
#include "checkpoint/output_folder.h"
#include "core/file_operations.h"

namespace zrun {

// An old checkpoint goes only after the new one has been written, and the model then takes its place.
int64_t ResultSizes::most_bytes(int64_t written, int64_t kept) const {
  const double kept_bytes =
      static_cast<double>(std::min(kept, written)) * static_cast<double>(checkpoint_bytes);
  return static_cast<int64_t>(std::min(kept_bytes, 0x1p62)) +
         (kept < written ? checkpoint_bytes : model_bytes);
}

ResultSizes result_sizes(const BaseModel& model, const Sharding& sharding, bool weights_only) {
  // Generous for a file's last block, and for a piece's entries in a header and the manifest.
  constexpr int64_t block_bytes = 4 * kibi;
  constexpr int64_t piece_bytes = 256;
  const ModelLayout& layout = model.parameters.layout;
  int64_t model_bytes = block_bytes;
  const ModelFiles weights(layout.tensors(), sharding.options.weight_type);
  for (const auto& file : weights.files) {
    model_bytes += file.layout.file_bytes + block_bytes;
  }
  for (const auto& file : model.companion_files) model_bytes += std::ssize(file.second) + block_bytes;

  const int64_t pieces = std::ssize(layout.parameters()) +
                         std::min(int64_t{layout.unit_count()} * sharding.ranks, layout.grains()) +
                         (layout.parameter_count() / extent_elements);
  int64_t field_bytes = pieces * piece_bytes;
  if (weights_only) return {model_bytes, model_bytes + field_bytes + block_bytes};
  for (const Parameter& parameter : layout.parameters()) {
    field_bytes += stored_bytes(sharding.options.state_type, parameter.elements.size());
  }
  return {model_bytes,
          model_bytes + (sharding.state_vectors() * field_bytes) + ((sharding.ranks + 1) * block_bytes)};
}

int64_t DiskBudget::log_bytes(int64_t step) const {
  constexpr int64_t entry_bytes = 700;
  return entry_bytes * (step / setup_.plan.logging_interval());
}

int64_t DiskBudget::places_left(int64_t step) const {
  const Config& config = setup_.config;
  if (!config.saving.save_total_limit) return std::numeric_limits<int64_t>::max();
  const OutputFolder folder(files_, config.saving.output_dir);
  const auto counts = [&](int64_t saved) { return saved <= step && !folder.is_rolling(saved); };
  return *config.saving.save_total_limit - std::ranges::count_if(folder.own_checkpoint_steps(), counts);
}

std::optional<std::string> DiskBudget::shortfall(int64_t needed_bytes, std::string_view purpose) const {
  return space_shortage(files_, setup_.config.saving.output_dir, needed_bytes,
                        fmt::format("saving {}", purpose));
}

void DiskBudget::check_run(int64_t steps_done, const Notify& notify) const {
  const int64_t places = places_left(steps_done);
  // A run that was stopped has left a checkpoint too many, which will make room for the next.
  if (places < 0) return;
  const int64_t interval = setup_.plan.save_interval();
  const int64_t total = setup_.plan.total_steps();
  const int64_t planned =
      interval > 0 && steps_done < total ? ceil_div(total, interval) - (steps_done / interval) : 0;
  try {
    planned > 0 ? check_checkpoint(steps_done, ModelFollows::yes) : check_model(steps_done);
  } catch (const Error& error) {
    throw InputError("{}{}", error.what(), planned > 0 ? ", or set save_strategy: no" : "");
  }
  const ResultSizes with_logs{sizes_.model_bytes, sizes_.checkpoint_bytes + log_bytes(total / 2)};
  if (const auto lack = shortfall(with_logs.most_bytes(planned, places), "this run's results")) {
    notify(warning("{}; later checkpoints will fail unless you free some space or {} save_total_limit", *lack,
                   setup_.config.saving.save_total_limit ? "lower" : "set"));
  }
}

void DiskBudget::check_checkpoint(int64_t step, ModelFollows model_follows) const {
  const int64_t own_bytes = sizes_.checkpoint_bytes + log_bytes(step);
  const auto lack =
      model_follows == ModelFollows::yes && places_left(step) > 0
          ? shortfall(own_bytes + sizes_.model_bytes + log_bytes(step), "a checkpoint and the final model")
          : shortfall(own_bytes, "a checkpoint");
  if (lack) throw SystemError("{}; free some space", *lack);
}

void DiskBudget::check_rolling_checkpoint(int64_t step) const {
  const OutputFolder folder(files_, setup_.config.saving.output_dir);
  const bool replaces_one = std::ranges::any_of(folder.own_checkpoint_steps(),
                                                [&](int64_t saved) { return folder.is_rolling(saved); });
  const int64_t own_bytes = sizes_.checkpoint_bytes + log_bytes(step);
  const auto lack = replaces_one ? shortfall(own_bytes, "a checkpoint")
                                 : shortfall((2 * own_bytes) + sizes_.model_bytes + log_bytes(step),
                                             "a rolling checkpoint, the next one and the final model");
  if (lack) throw SystemError("{}; free some space, or set max_unsaved_minutes: 0", *lack);
}

void DiskBudget::check_model(int64_t step) const {
  if (const auto lack = shortfall(sizes_.model_bytes + log_bytes(step), "the model")) {
    throw SystemError("{}; free some space", *lack);
  }
}

}  // namespace zrun
