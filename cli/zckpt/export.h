#pragma once

#include "cli/zckpt/report.h"

namespace zrun::tools {

enum class ExportFormat { hf, deepspeed, state };

// What is absent is as in the checkpoint.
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
  // The source of config.json and the tokenizer, for those two.
  std::optional<Path> model;
};

// The target appears whole or not at all.
void export_checkpoint(FileSystem& files, const ExportRequest& request, const Observer& observer);

}  // namespace zrun::tools
