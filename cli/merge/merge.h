#pragma once

#include "checkpoint/adapter_files.h"
#include "cli/merge/trained_base.h"
#include "core/feedback.h"
#include "runtime/config/config.h"

namespace zrun {

struct MergeRequest {
  Path model;
  Path target;
  bool overwrite = false;  // Whether to replace another model in the target.
  int threads = 1;
  bool allow_other_base = false;
  int64_t sequence_len = 0;              // The length that the adapter was trained with.
  std::optional<BaseRounding> rounding;  // It does not apply to a model that is stored quantized.
};

// Writes the model with the adapter merged in. The target cannot be loaded until it is complete. After a
// failure or a kill, the same request reuses the finished weight files.
void merge_adapter(FileSystem& files, const AdapterFiles& adapter, const MergeRequest& request,
                   Feedback& feedback);

// `zrun merge`. Returns the merged model's folder. `adapter_is_named` says that the command line set
// lora_model_dir.
Path merge(const Config& config, bool adapter_is_named, const Console& console);

}  // namespace zrun
