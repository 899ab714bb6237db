#pragma once

#include "checkpoint/saved_state.h"

namespace zrun::tools {

// What a checkpoint holds, whichever program wrote it.
struct Contents {
  explicit Contents(const proto::Manifest& manifest);

  bool is_deepspeed = false;
  DType weight_type = DType::f32;
  DType moment_type = DType::f32;
  bool has_moments = true;
  bool has_master = false;
  std::vector<TensorInfo> tensors;
  int64_t parameters = 0;
};

}  // namespace zrun::tools
