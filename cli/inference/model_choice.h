#pragma once

#include "runtime/config/config.h"
#include "runtime/train/setup/launched_rank.h"

namespace zrun {

// Which weights `zrun evaluate` and `zrun generate` use. By default they are the run's result.
struct ModelChoice {
  std::optional<Path> folder;  // A model, a checkpoint or an adapter.
  bool wants_base = false;
  // The command line sets these keys, which is how axolotl's commands name a model.
  bool names_base_model = false;
  bool names_lora_model_dir = false;
};

// Collective. Returns the config of a run that starts from the chosen weights, and spends as little memory on
// training as it can. Loading that run's model thus honours every key that shapes it.
Config config_for_inference(Config config, const ModelChoice& choice, LaunchedRank& rank);

}  // namespace zrun
