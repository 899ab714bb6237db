#pragma once

#include "checkpoint/saved_state.h"
#include "runtime/inputs/model_origin.h"
#include "runtime/inputs/tuned_model.h"

namespace zrun {

constexpr std::string_view base_weights_setting = "base_model's digest";
constexpr std::string_view base_name_setting = "base_model on the Hub";

// Where a run's first weights come from.
struct WeightSource {
  // Of the trained weights. With neither, they are drawn at random.
  std::optional<WeightFiles> model;
  std::unique_ptr<SavedState> checkpoint;
  bool resumes_automatically = false;
  std::optional<WeightFiles> base;  // The model under an adapter.

  // What the run began from. A full fine-tune resumes without base_model's weights, so the first is empty
  // if neither those nor the checkpoint tell.
  std::string base_digest;
  std::string adapter_digest;  // Of lora_model_dir.
};

// Collective. `source` has only its checkpoint, if there is one, and how that was chosen.
WeightSource open_weight_source(const Config& config, WeightSource source, const ModelOrigin& origin,
                                TunedModel& model, Communicator& communicator, ProgressDisplay& display);

}  // namespace zrun
