#pragma once

#include "cli/inference/model_choice.h"

namespace zrun {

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
