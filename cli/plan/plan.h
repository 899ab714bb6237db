#pragma once

#include "cli/plan/estimate.h"
#include "core/feedback.h"
#include "core/json.h"

namespace zrun {

// The text and the JSON hold the same facts.
struct PlanReport {
  std::string text;
  OrderedJson json;
};

// `zrun plan`. It reads neither the weights nor the data.
// Unless `ranks_per_host` is given, a host has eight GPUs, or all the ranks of a CPU job.
PlanReport plan_run(const Config& config, int ranks, std::optional<int> ranks_per_host,
                    const std::optional<Rates>& rates, const Console& console);

}  // namespace zrun
