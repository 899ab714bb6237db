#pragma once

#include "model/parameters.h"

namespace zrun {

// Makes the model's tensors the base, and lays out adapters on the linear maps that the spec targets.
void add_adapters(const LoraSpec& lora, DecoderParameters& parameters);

// For PEFT's `target_modules`: a last part where all modules that end in it are adapted, and else whole
// names.
std::vector<std::string> adapted_modules(const DecoderParameters& parameters);

}  // namespace zrun
