#pragma once

#include <optional>

#include "model/spec.h"
#include "sharding/layout.h"

namespace zrun {

// Indices into DecoderParameters::layout.
struct LoraParameters {
  int a = 0;  // [rank, in]
  int b = 0;  // [out, rank]
};

// The other ints are indices into DecoderParameters::model_layout().
struct LinearParameters {
  static constexpr int absent = -1;

  int weight = absent;
  std::optional<int> bias;
  std::optional<LoraParameters> lora;
};

// A sublayer that is one matrix has only `output` or `down`.
struct LayerParameters {
  static constexpr int most_linear_maps = 7;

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
  // Throws an InputError if a target of the LoRA matches nothing.
  explicit DecoderParameters(const DecoderSpec& spec);

  const ModelLayout& model_layout() const { return base ? *base : layout; }

  ModelLayout layout;               // What is trained: the model, or its adapters under PEFT's names.
  std::optional<ModelLayout> base;  // The model under adapters.
  int embedding_unit = 0;
  int embedding = 0;
  std::vector<LayerParameters> layers;
  int head_unit = 0;
  int final_norm = 0;
  int head = 0;
};

constexpr std::string_view head_tensor_name = "lm_head.weight";

}  // namespace zrun
