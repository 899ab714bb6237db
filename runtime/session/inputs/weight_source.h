#pragma once

#include "checkpoint/saved_state.h"
#include "comm/job_failure.h"
#include "core/hash.h"
#include "runtime/session/inputs/model_origin.h"
#include "runtime/session/inputs/tuned_model.h"

namespace zrun {

constexpr std::string_view base_weights_setting = "base_model's digest";
constexpr std::string_view named_checkpoint_setting = "resume_from_checkpoint's digest";
constexpr std::string_view base_name_setting = "base_model on the Hub";

// Tells a restart of the command which checkpoints came after the one that it names. A path would be
// published.
inline std::string named_checkpoint_digest(const Config& config) {
  return config.saving.resume_from_checkpoint ? to_hex(sha256(config.saving.resume_from_checkpoint->native()))
                                              : "";
}

// The newest checkpoint in hub_model_id is not of this run. All ranks throw it.
class AnotherRunOnHub : public SharedError {
 public:
  AnotherRunOnHub(const Config& config, std::string_view differences)
      : SharedError(
            ExitStatus::bad_input,
            fmt::format(
                "{0} holds another run, which differs in {1}; choose another hub_model_id, or replace "
                "that run with --hub_overwrite=true",
                config.publishing.hub_model_id, differences)) {}
};

// Where a run's first weights come from.
struct WeightSource {
  // Of the trained weights. With neither, they are drawn at random.
  std::optional<WeightFiles> model;
  std::unique_ptr<SavedState> checkpoint;
  bool resumes_automatically = false;
  // While this is set, `checkpoint` has only the manifest of the one at this address.
  std::string awaited_address;
  std::optional<WeightFiles> base;  // The model under an adapter.

  // What the run began from. A full fine-tune resumes without base_model's weights, so the first is empty
  // if neither those nor the checkpoint tell.
  std::string base_digest;
  std::string adapter_digest;  // Of lora_model_dir.
};

// Collective. Unties the model's head if its weights call for that.
WeightFiles open_weights_and_settle_head(BaseModel& model, Communicator& communicator, const Notify& notify);

// Collective. `source` has only its checkpoint, if there is one, and how that was chosen. It may untie the
// head of `model`.
WeightSource open_weight_source(const Config& config, WeightSource source, const ModelOrigin& origin,
                                TunedModel& model, Communicator& communicator, Feedback& feedback);

}  // namespace zrun
