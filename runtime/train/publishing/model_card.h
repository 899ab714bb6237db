#pragma once

#include "core/feedback.h"
#include "runtime/config/config.h"

namespace zrun {

constexpr std::string_view readme_name = "README.md";
constexpr std::string_view loss_curve_name = "zrun-loss.svg";

struct ModelCard {
  std::string readme;
  std::string loss_curve;  // Empty if there is nothing to draw.
};

// Whether zrun wrote this README.md, and nobody has changed it since.
bool is_unedited_card(std::string_view readme);

// Makes and saves the card of the result in output_dir. A failure is only a warning: the result is safe.
std::optional<ModelCard> write_model_card(const Config& config, Feedback& feedback);

// Writes the card of the model that `zrun merge` has saved in `folder`.
void write_merged_model_card(const Config& config, const Path& folder, Feedback& feedback);

// Like write_model_card, but only replaces an earlier run's unedited card, which would describe the wrong
// model. A loss curve whose card has been deleted is removed.
void refresh_model_card(const Config& config, Feedback& feedback);

}  // namespace zrun
