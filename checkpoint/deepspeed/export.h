#pragma once

#include "checkpoint/deepspeed/deepspeed.h"
#include "checkpoint/torch/pickle_writer.h"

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

// The type in which the run computed, and in which DeepSpeed keeps the module.
DType module_type(const proto::Manifest& manifest);

// The dicts that DeepSpeed expects in its files, around tensors that are already written.
class ExportPickles {
 public:
  ExportPickles(SavedState& state, const ExportLayout& layout, const ExportOptions& options);

  // `module` has all tensors, and `frozen_pieces` this rank's part of the frozen ones.
  Pickled model_file(pickled::Members module, const pickled::Members& frozen_pieces) const;

  // `tensors` has, for each flat group in turn, those of shard_fields.
  Pickled shard(const pickled::Items& tensors) const;

 private:
  Pickled scheduler() const;
  Pickled parameter_groups() const;

  const proto::Manifest& manifest_;
  const ExportLayout& layout_;
  const ExportOptions& options_;
  bool tied_;
  double learning_rate_;
  Pickled parameter_groups_;
};

}  // namespace zrun::deepspeed
