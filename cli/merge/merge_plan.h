#pragma once

#include "checkpoint/adapter_files.h"

namespace zrun {

// How one tensor of a merged model is made. The steps apply in this order, and each may be absent.
struct TensorRecipe {
  std::string source;       // The model's tensor, which also gives the type and the shape.
  std::string replacement;  // The adapter's tensor that takes its place.
  const TokenRows* tokens = nullptr;
  const LoraModule* lora = nullptr;  // For the module's weight, or with lora_bias for its bias.

  bool changes_it() const { return !replacement.empty() || tokens != nullptr || lora != nullptr; }
};

// What PEFT's merge_and_unload would make of each tensor of a model.
struct MergePlan {
  // Throws an InputError unless all that the adapter applies has its place. It points into `adapter`.
  MergePlan(const WeightFiles& model, const JsonFields& config, const AdapterFiles& adapter);

  std::map<std::string, TensorRecipe> tensors;  // By the name in the merged model.
  bool unties_head = false;                     // So its config must say that.
};

}  // namespace zrun
