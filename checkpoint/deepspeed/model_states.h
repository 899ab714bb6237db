#pragma once

#include "checkpoint/torch/torch_reader.h"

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

}  // namespace zrun::deepspeed
