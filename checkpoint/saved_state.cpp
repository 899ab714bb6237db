#include "checkpoint/saved_state.h"

#include <fmt/ranges.h>

#include "checkpoint/checkpoint_reader.h"
#include "checkpoint/deepspeed/deepspeed.h"
#include "checkpoint/model_files.h"
#include "core/lora_names.h"
#include "core/text.h"

namespace zrun {

void SavedState::require_optimizer_state() const {
  if (!manifest().weights_only()) return;
  throw InputError(
      "{} was saved with save_only_model, and has no optimizer state; to start a new run from its weights, "
      "set it as base_model, or as lora_model_dir if it is an adapter",
      folder().string());
}

std::string SavedState::difference_from(std::span<const TensorInfo> tensors) const {
  std::map<std::string, Shape> saved;
  for (const proto::TensorRecord& tensor : manifest().tensors()) saved[tensor.name()] = info_of(tensor).shape;
  for (const TensorInfo& tensor : tensors) {
    const auto match = saved.extract(tensor.name);
    if (match.empty()) return "it lacks " + tensor.name;
    if (match.mapped() != tensor.shape) {
      return fmt::format("{} is {}, not {}", tensor.name, match.mapped(), tensor.shape);
    }
  }
  return saved.empty() ? "" : "it also has " + in_quotes(saved.begin()->first);
}

void SavedState::require(std::span<const TensorInfo> tensors) const {
  require_optimizer_state();
  const std::string difference = difference_from(tensors);
  if (difference.empty()) return;
  const bool has_adapter = std::ranges::any_of(manifest().tensors(), is_lora_a, &proto::TensorRecord::name);
  if (has_adapter || is_adapter(tensors)) {
    throw InputError(
        "{} does not fit this run: {}; set base_model, adapter, lora_r and the adapter's modules as they "
        "were",
        folder().string(), difference);
  }
  throw InputError(
      "{} was saved from another model than base_model: {}; set base_model to the one that it was "
      "trained from",
      folder().string(), difference);
}

std::unique_ptr<SavedState> open_checkpoint(FileSystem& files, const Path& folder) {
  if (!files.exists(folder / manifest_name) && deepspeed::is_checkpoint(files, folder)) {
    return deepspeed::open(files, folder);
  }
  return std::make_unique<CheckpointReader>(files, folder);
}

}  // namespace zrun
