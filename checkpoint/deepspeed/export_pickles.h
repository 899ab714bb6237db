#pragma once

#include "checkpoint/deepspeed/export_layout.h"
#include "checkpoint/torch/pickle_writer.h"

namespace zrun::deepspeed {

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
