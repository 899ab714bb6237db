#pragma once

#include <string>
#include <vector>

#include "cli/inference/inference.h"
#include "cli/plan/estimate.h"

namespace zrun {

struct ZrunArguments {
  enum class Command { train, plan, probe, preview, evaluate, generate, merge, track, doctor, print_text };

  Command command = Command::train;
  Path config;
  std::vector<Override> overrides;
  bool json = false;
  bool quick = false;
  std::optional<int> ranks;
  std::optional<int> ranks_per_host;
  std::optional<Rates> rates;
  std::vector<int64_t> sizes;
  std::optional<int64_t> limit;
  ModelChoice model;
  bool includes_training_data = false;
  GenerateOptions generation;
  std::string text;  // The help or the version.
};

// `words` are the arguments after the program's name. Throws an InputError for wrong usage.
ZrunArguments parse_zrun_arguments(const std::vector<std::string>& words);

}  // namespace zrun
