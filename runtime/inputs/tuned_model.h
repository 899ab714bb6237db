#pragma once

#include "core/text.h"
#include "runtime/config/config.h"
#include "runtime/inputs/base_model.h"

namespace zrun {

// The model in `folder` as the config trains it: with its adapters, and with the files that its results need.
BaseModel describe_tuned_model(const Config& config, const Path& folder, const Notify& notify);

// Throws unless lora_model_dir fits the model.
WeightFiles open_adapter(const Path& folder, const BaseModel& model);

}  // namespace zrun
