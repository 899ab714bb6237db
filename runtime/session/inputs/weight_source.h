#pragma once

#include "checkpoint/saved_state.h"
#include "comm/job_control.h"
#include "core/hash.h"
#include "runtime/session/inputs/model_origin.h"
#include "runtime/session/inputs/tuned_model.h"

namespace zrun {

constexpr std::string_view base_weights_setting = "base_model's digest";
constexpr std::string_view named_checkpoint_setting = "resume_from_checkpoint's digest";
constexpr std::string_view base_name_setting = "base_model on the Hub";

// Lets a restarted command find the checkpoints that came after the one it names. It is a digest, because
// checkpoints are published and a local path must not be.
inline std::string named_checkpoint_digest(const Config& config) {
  return config.saving.resume_from_checkpoint ? to_hex(sha256(config.saving.resume_from_checkpoint->native()))
                                              : "";
}

// Where a run's first weights come from.
struct WeightSource {
  // Of the trained weights. With neither, they are drawn at random.
  std::optional<WeightFiles> model;
  std::unique_ptr<SavedState> checkpoint;
  bool resumes_automatically = false;
  // While this is set, `checkpoint` has only the manifest of the one at this address.
  std::string awaited_address;
  std::optional<WeightFiles> base;  // The model under an adapter.

  // Digests of the weights that the run began from. A full fine-tune can resume without base_model's weights,
  // so base_digest is empty if those are missing and the checkpoint did not record it.
  std::string base_digest;
  std::string adapter_digest;  // Of lora_model_dir.
};

// Collective. Gives a tied model a head of its own if `is_untied`, on which all ranks must agree.
void untie_head_if(bool is_untied, BaseModel& model, JobControl& job, const Notify& notify);

// Collective. Opens and hashes the weights of base_model and lora_model_dir, as far as the run needs them.
// `source` has only its checkpoint, if there is one, and how that was chosen. It may untie the head of
// `model`.
WeightSource open_weight_source(const Config& config, WeightSource source, const ModelOrigin& origin,
                                TunedModel& model, JobControl& job, Feedback& feedback);

}  // namespace zrun
