#pragma once

#include "checkpoint/saved_state.h"
#include "core/json.h"
#include "core/text.h"

// zckpt's operations on checkpoints. Their memory use does not grow with the size of a tensor or a file.
namespace zrun::tools {

// A command's result, as text and as JSON.
struct Report {
  std::string text;  // Already escaped for a terminal.
  OrderedJson json;
  bool passed = true;
};

struct Observer {
  Notify notify = [](const Message& /*message*/) {};
  // Never called by two threads at once. It may throw to stop the work.
  std::function<void(std::string_view activity, int64_t done_bytes, int64_t total_bytes)> progress =
      [](std::string_view, int64_t, int64_t) {};
};

// What a checkpoint holds, whichever program wrote it.
struct Contents {
  explicit Contents(const proto::Manifest& manifest);

  bool is_deepspeed = false;
  DType weight_type = DType::f32;
  DType moment_type = DType::f32;
  bool has_moments = true;
  bool has_master = false;
  std::vector<TensorInfo> tensors;
  int64_t parameters = 0;
};

// Throws an InputError that says what `folder` is, unless it looks like a checkpoint.
void require_checkpoint(FileSystem& files, const Path& folder);

// Opens a checkpoint to read its tensors. Damaged tensors are an error, and other damaged files a warning.
std::unique_ptr<SavedState> open_for_values(FileSystem& files, const Path& folder, const Observer& observer);

// Describes a checkpoint without reading its values.
Report inspect(FileSystem& files, const Path& folder);

// Reads every byte, on up to `cores` threads, and names each damaged file.
Report verify(FileSystem& files, const Path& folder, int cores, const Observer& observer);

// Passes if both hold the same step, weights and moments, however they are stored. A NaN equals a NaN.
Report compare(FileSystem& files, const Path& first_folder, const Path& second_folder,
               const Observer& observer);

enum class ExportFormat { hf, deepspeed, state };

// Options that are not set take their values from the checkpoint.
struct ExportRequest {
  Path checkpoint;
  Path target;
  ExportFormat format = ExportFormat::hf;
  std::optional<DType> weight_type;  // For hf.
  // For deepspeed.
  std::optional<int> ranks;
  std::optional<int> stage;
  bool single_group = false;
  std::optional<int64_t> sub_group_size;
  // For hf and deepspeed: the folder that supplies config.json and the tokenizer.
  std::optional<Path> model;
};

// The target folder appears atomically.
void export_checkpoint(FileSystem& files, const ExportRequest& request, const Observer& observer);

}  // namespace zrun::tools
