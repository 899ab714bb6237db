#pragma once

#include "checkpoint/deepspeed/deepspeed.h"

namespace zrun::deepspeed {

struct FlatGroup {
  std::vector<TensorInfo> tensors;
  int64_t elements = 0;
  int64_t share = 0;  // The elements on each rank, with padding.
};

struct ParameterGroup {
  bool decays = false;
  std::vector<int64_t> flat_groups;  // One, or in stage 3 its sub-groups.
};

// The tensors as DeepSpeed would arrange them for the transformers model. DeepSpeed loads them by position,
// not by name.
struct ExportLayout {
  std::vector<TensorInfo> tensors;  // In the order of named_parameters().
  std::vector<TensorInfo> frozen;
  std::vector<FlatGroup> flat_groups;
  std::vector<ParameterGroup> parameter_groups;
};

// Throws an InputError for options that DeepSpeed does not have.
ExportLayout lay_out_export(const SavedState& state, const ExportOptions& options);

}  // namespace zrun::deepspeed
