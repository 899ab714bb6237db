#pragma once

#include "core/json.h"
#include "core/progress_display.h"
#include "runtime/config/config.h"

namespace zrun {

constexpr std::string_view readme_name = "README.md";
constexpr std::string_view loss_curve_name = "zrun-loss.svg";

struct ModelCard {
  std::string readme;
  std::string loss_curve;  // Empty if there is nothing to draw.
};

// It holds numbers and names of repositories, but no path and no other text of the user's.
ModelCard make_model_card(const Config& config, const Json& trainer_state);

// Whether zrun wrote this README.md, and nobody has changed it since.
bool is_unedited_card(std::string_view readme);

// False, with nothing written, if the folder has any other README.md.
bool save_model_card(FileSystem& files, const Path& folder, const ModelCard& card);

// Makes and saves the card of the result in output_dir. A failure is only a warning: the result is safe.
std::optional<ModelCard> write_model_card(const Config& config, ProgressDisplay& display);

}  // namespace zrun
