#pragma once

#include "runtime/api/state.h"

// What a Model refuses. Each of these throws an InputError, and none is collective.
namespace zrun {

void require_model_options(const ModelOptions& options);
void require_sequences(const detail::ModelState& model, const std::vector<Sequence>& sequences);
void require_token_weights(const std::vector<Sequence>& sequences, const TokenValues& weights);
void require_sampling(const detail::ModelState& model, const std::vector<Tokens>& prompts,
                      const SampleOptions& options);

}  // namespace zrun
