#pragma once

#include "checkpoint/deepspeed/state_files.h"
#include "checkpoint/deepspeed/step_folder.h"

namespace zrun::deepspeed {

// An array that consecutive files hold in equal shares.
struct SpreadArray {
  size_t first_file = 0;
  std::vector<StoredFloats> shares;  // None for an array of zeros.
};

// Element i of a tensor is at place p = start + i, counted across files of `share` elements each:
// in file p / share, at `offset` + p % share of that file's part of the array.
struct Placement {
  size_t array = 0;  // The weights' array. A trained tensor's moments are in the next two arrays.
  bool frozen = false;
  int64_t elements = 0;
  int64_t start = 0;
  int64_t share = 0;
  int64_t offset = 0;
};

// Where every value of a checkpoint lies. It keeps no pickle and no open file.
struct StateIndex {
  ModelStates model;
  OptimizerFacts optimizer;
  std::vector<Path> files;  // The shards in rank order, then the model files.
  std::vector<int64_t> file_bytes;
  std::vector<SpreadArray> arrays;
  std::map<std::string, Placement> placements;
};

// Reads the pickles one at a time, and checks that they are all there and describe one step.
StateIndex index_state(FileSystem& files, const StepFolder& folder);

}  // namespace zrun::deepspeed
