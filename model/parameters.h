#pragma once

#include <optional>

#include "model/spec.h"
#include "sharding/layout.h"

namespace zrun {

// The ints are indices into ModelLayout::parameters().
struct LinearParameters {
  int weight = 0;
  std::optional<int> bias;
};

struct LayerParameters {
  int unit = 0;
  int attention_norm = 0;
  LinearParameters query;
  LinearParameters key;
  LinearParameters value;
  LinearParameters output;
  std::optional<int> query_norm;
  std::optional<int> key_norm;
  int mlp_norm = 0;
  LinearParameters gate;
  LinearParameters up;
  LinearParameters down;
};

// A decoder's parameters, under their Hugging Face names. With a tied embedding, head_unit is embedding_unit.
struct DecoderParameters {
  explicit DecoderParameters(const DecoderSpec& spec);

  ModelLayout layout;
  int embedding_unit = 0;
  int embedding = 0;
  std::vector<LayerParameters> layers;
  int head_unit = 0;
  int final_norm = 0;
  int head = 0;
};

constexpr std::string_view head_tensor_name = "lm_head.weight";

}  // namespace zrun
