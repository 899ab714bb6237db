#pragma once

#include "cli/inference/model_choice.h"

namespace zrun {

struct EvaluateOptions {
  bool includes_training_data = false;
  bool as_json = false;
};

// Collective. Prints the chosen model's loss on the config's validation data, as training would measure it.
void evaluate(const Config& config, const ModelChoice& choice, const EvaluateOptions& options,
              JobControl& job, const Console& console, const PrintLine& print);

}  // namespace zrun
