#pragma once

#include "checkpoint/adapter_files.h"
#include "core/text.h"
#include "runtime/config/config.h"
#include "runtime/session/inputs/base_model.h"

namespace zrun {

// A model as a config trains it: with its adapters, and with the files that its results need.
struct TunedModel : BaseModel {
  using BaseModel::BaseModel;

  // The weights of lora_model_dir, once. Throws unless they fit the model.
  WeightFiles take_saved_adapter();

  std::optional<AdapterFiles> saved_adapter;
  // The tokens that the config added or overrode, in ascending order. A new pad token is not among them
  // unless it has another use too, because it is never trained.
  std::vector<int32_t> added_token_ids;
};

// `folder` has the config and the tokenizer of base_model.
TunedModel describe_tuned_model(const Config& config, const Path& folder, const Notify& notify);

}  // namespace zrun
