#pragma once

#include "runtime/config/config.h"
#include "runtime/session/inputs/base_model.h"

// Turns a config's patterns into the names of a model's modules and tensors.
namespace zrun {

// Replaces each target that is a regular expression with the modules whose whole name it matches.
std::vector<std::string> expand_lora_targets(std::span<const std::string> targets,
                                             const DecoderParameters& model);

// The value of DecoderSpec::unfrozen for axolotl's unfrozen_parameters.
std::map<std::string, std::vector<Range>> find_unfrozen(std::span<const std::string> patterns,
                                                        const BaseModel& model);

// A model that is stored quantized keeps its format, whatever the config says.
std::optional<QuantizationSpec> choose_quantization(const AdapterSection& keys, const BaseModel& model,
                                                    const Notify& notify);

// Throws an InputError unless the weights are quantized as the model's config.json says.
void require_stored_quantization(const BaseModel& model, const WeightFiles& weights);

}  // namespace zrun
