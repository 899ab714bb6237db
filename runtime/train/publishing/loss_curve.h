#pragma once

#include <string>
#include <vector>

#include "core/json.h"

namespace zrun {

struct LossPoint {
  double step = 0;
  double loss = 0;  // NaN where it was not finite.
};

using LossSeries = std::vector<LossPoint>;

// The entries of trainer_state.json's log_history that have `key`.
LossSeries read_losses(const Json& history, std::string_view key);

// Whether the picture starts like one from draw_loss_curve, so that zrun may replace it.
bool is_loss_curve(std::string_view picture);

// An SVG picture, whose size does not grow with the run. Empty if no loss is finite.
std::string draw_loss_curve(const LossSeries& training, const LossSeries& evaluation);

}  // namespace zrun
