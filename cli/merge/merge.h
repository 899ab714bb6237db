#pragma once

#include "checkpoint/adapter_files.h"
#include "core/feedback.h"
#include "runtime/config/config.h"

namespace zrun {

struct MergeRequest {
  Path model;
  Path target;
  bool overwrite = false;  // Another model that the target holds.
  int threads = 1;
  bool allow_other_base = false;
  int64_t sequence_len = 0;  // That the adapter was trained with.
};

// Writes the model with the adapter added in. The target never loads before it is whole, and after a failure
// or a kill the same request keeps the weight files that were finished.
void merge_adapter(FileSystem& files, const AdapterFiles& adapter, const MergeRequest& request,
                   Feedback& feedback);

// `zrun merge`. Returns the folder. `adapter_is_named` if lora_model_dir came from the command line.
Path merge(const Config& config, bool adapter_is_named, const Console& console);

}  // namespace zrun
