#pragma once

#include "checkpoint/saved_state.h"

namespace zrun::deepspeed {

// Whether `folder` holds DeepSpeed's files, or a `latest` file or a global_step folder that leads to them.
bool is_checkpoint(FileSystem& files, const Path& folder);

std::unique_ptr<SavedState> open(FileSystem& files, const Path& folder);

struct ExportOptions {
  int ranks = 1;
  int stage = 2;
  // DeepSpeed loads only the groups of its own optimizer. Hugging Face's Trainer makes two, the tensors with
  // weight decay and the rest, unless ds_config.json has an `optimizer` block: that makes one.
  bool single_group = false;
  // In stage 3, this must match sub_group_size in ds_config.json.
  int64_t sub_group_size = 1'000'000'000;
  std::function<void(int64_t done_bytes, int64_t total_bytes)> progress = [](int64_t, int64_t) {};
};

// The bytes that write() will take, or slightly more.
int64_t exported_bytes(const SavedState& state, const ExportOptions& options);

// Writes and syncs `latest` and the folder that it names into `folder`, which exists and is empty.
void write(SavedState& state, FileSystem& files, const Path& folder, const ExportOptions& options);

}  // namespace zrun::deepspeed
