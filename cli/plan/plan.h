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
PlanReport plan_run(const Config& config, int ranks, const std::optional<Rates>& rates,
                    const Console& console);

}  // namespace zrun
