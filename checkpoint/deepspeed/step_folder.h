#pragma once

#include "checkpoint/torch/damage.h"
#include "core/file_system.h"

namespace zrun::deepspeed {

constexpr std::string_view latest_name = "latest";
constexpr std::string_view step_prefix = "global_step";
constexpr int max_ranks = 1 << 16;

std::string shard_name(bool bf16, int rank);
// Stages 1 and 2 have one model file, that of rank 0.
std::string model_file_name(int stage, int rank);
// The rank in the name of a shard or of a stage 3 model file.
std::optional<int> rank_in(std::string_view name);

// The folder that holds the .pt files of one step.
struct StepFolder {
  Path path;
  Path parent;  // Where trainers put config.json and their own state.
  bool bf16 = false;
  int last_rank = 0;  // The highest rank among the shards in the folder.
};

// `folder` is that folder or its parent. Refuses the kinds of checkpoint that the files' names give away.
StepFolder find_step_folder(FileSystem& files, const Path& folder);

// Throws for an intact checkpoint whose optimizer state zrun cannot use.
[[noreturn]] inline void refuse_kind(const Path& path, std::string_view kind) {
  throw InputError(
      "{} {}, and zrun reads only data-parallel ZeRO checkpoints of Adam; save the model in Hugging Face's "
      "format, and start from it as base_model",
      printable_line(path.string()), kind);
}

}  // namespace zrun::deepspeed
