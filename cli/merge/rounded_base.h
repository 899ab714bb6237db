#pragma once

#include "checkpoint/weight_files.h"

namespace zrun {

// How the frozen linear layers were quantized while an adapter was trained. The adapter has learnt to make up
// for that rounding, so it is merged into the same values.
struct BaseRounding {
  // The model with those layers' weights quantized. Reading one gives the dequantized values.
  WeightFiles apply(const WeightFiles& model, int threads) const;
  // Identifies the rounding in a merge's stamp.
  std::string facts() const;

  DType type = DType::nf4;
  DType loaded_type = DType::bf16;
  std::vector<std::string> skip_patterns;
};

}  // namespace zrun
