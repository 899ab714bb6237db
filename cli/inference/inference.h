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

struct EvaluateOptions {
  bool includes_training_data = false;
  bool as_json = false;
};

// Collective. Prints the chosen model's loss on the config's validation data, as training would measure it.
void evaluate(const Config& config, const ModelChoice& choice, const EvaluateOptions& options,
              JobControl& job, const Console& console, const PrintLine& print);

struct GenerateOptions {
  std::vector<std::string> prompts;  // Without any, they come from standard input.
  std::optional<std::string> system;
  bool is_chat = false;  // Each prompt is a turn of one conversation.
  bool is_raw = false;
  int64_t max_new_tokens = 512;
  std::optional<double> temperature;
  std::optional<int64_t> top_k;
  std::optional<double> top_p;
  bool as_json = false;
};

// Collective. Rank 0 reads the prompts, and gives each response to `write` while it is generated.
void generate(const Config& config, const ModelChoice& choice, const GenerateOptions& options,
              JobControl& job, const Console& console, const std::function<void(std::string_view)>& write);

}  // namespace zrun
