#pragma once

#include "checkpoint/adapter_files.h"

namespace zrun {

// How to compute one tensor of the merged model. The steps apply in this order, and all but the first are
// optional.
struct TensorRecipe {
  std::string source;       // The model's tensor, which also gives the type and the shape.
  std::string replacement;  // The adapter's tensor that takes its place.
  const TokenRows* tokens = nullptr;
  const LoraModule* lora = nullptr;  // For the module's weight, or with lora_bias for its bias.

  bool changes_source() const { return !replacement.empty() || tokens != nullptr || lora != nullptr; }
};

// The recipe for each tensor, such that the result computes what the unmerged PeftModel does.
struct MergePlan {
  // Throws an InputError if an adapter tensor has no match in the model. `adapter` must outlive the plan.
  MergePlan(const WeightFiles& model, const JsonFields& config, const AdapterFiles& adapter);

  std::map<std::string, TensorRecipe> tensors;  // By the name in the merged model.
  bool unties_head = false;                     // If so, config.json needs tie_word_embeddings: false.
};

}  // namespace zrun
