#pragma once

#include "cli/plan/estimate.h"
#include "core/feedback.h"
#include "core/json.h"

namespace zrun {

struct PlanRequest {
  int ranks = 1;
  std::optional<Rates> rates;
};

// The text and the JSON hold the same facts.
struct PlanReport {
  std::string text;
  OrderedJson json;
};

// `zrun plan`. It reads neither the weights nor the data.
PlanReport plan_run(const Config& config, const PlanRequest& request, const Console& console);

}  // namespace zrun
