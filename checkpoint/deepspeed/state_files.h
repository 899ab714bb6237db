#pragma once

#include "checkpoint/torch/torch_reader.h"

// Readers for the two kinds of file in a DeepSpeed checkpoint.
namespace zrun::deepspeed {

struct Parameter {
  TensorInfo info;
  // The flat group that holds it; none if it is frozen.
  std::optional<size_t> group;
  // In stages 1 and 2 the whole tensor, in the type of the run. In stage 3 this rank's piece, if it is
  // frozen.
  std::optional<StoredFloats> stored;

  bool operator==(const Parameter& other) const { return info == other.info && group == other.group; }
};

// The contents of a *_model_states.pt file.
struct ModelStates {
  int64_t step = 0;
  int64_t skipped_steps = 0;
  int64_t global_batch_size = 0;  // 0 if it is not known.
  std::string version;
  std::vector<Parameter> parameters;        // In the module's order, without aliases.
  std::vector<std::vector<size_t>> groups;  // Indices into `parameters`, in the order of each flat group.
};

ModelStates read_model_states(const TorchReader& file, int stage, int ranks);

// What all shards of one step have in common.
struct OptimizerFacts {
  int stage = 0;
  int ranks = 0;
  int64_t updates = 0;
  // These come from the first parameter group, except that weight decay is the largest of all groups, because
  // norms and biases often have none.
  double learning_rate = 0;
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  double weight_decay = 0;

  bool operator==(const OptimizerFacts&) const = default;
};

struct FlatTensor {
  StoredFloats values;
  int64_t elements = 0;
};

// The contents of an *_optim_states.pt file.
struct OptimizerStates {
  OptimizerFacts facts;
  // For each flat group, in the order of shard_fields. Before the first update there are only weights.
  std::vector<std::vector<FlatTensor>> groups;
};

OptimizerStates read_optimizer_states(const TorchReader& file);

}  // namespace zrun::deepspeed
