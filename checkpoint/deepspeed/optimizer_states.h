#pragma once

#include "checkpoint/torch/torch_reader.h"

namespace zrun::deepspeed {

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
