#pragma once

#include "runtime/api/state.h"

// Turns what a program hands the library into zrun's own types. Whatever is wrong is an InputError.
namespace zrun {

inline DType type_for(Precision precision) { return precision == Precision::bf16 ? DType::bf16 : DType::f32; }

ModelLayout layout_for(const std::vector<UnitShapes>& units);

// Collective. This rank's GPU, or none for the CPU.
std::optional<int> gpu_for(const OptimizerOptions& options, detail::JobState& job);
EngineOptions engine_options_for(const OptimizerOptions& options, std::optional<int> gpu);

// Collective. `description` holds whatever else must be the same on all ranks.
void require_same_model(const ModelLayout& layout, const EngineOptions& options, std::string description,
                        JobControl& control);

void require_unit(const ModelLayout& layout, int unit);
std::vector<Tensor> tensors_for(const ModelLayout& layout, int unit, std::span<const Values> values);
void require_settings(const ModelLayout& layout, std::span<const AdamW> settings, double max_gradient_norm);

// What a Model refuses. None of these is collective.
void require_model_options(const ModelOptions& options);
void require_sequences(const detail::ModelState& model, const std::vector<Sequence>& sequences);
void require_token_weights(const std::vector<Sequence>& sequences, const TokenValues& weights);
void require_sampling(const detail::ModelState& model, const std::vector<Tokens>& prompts,
                      const SampleOptions& options);

}  // namespace zrun
