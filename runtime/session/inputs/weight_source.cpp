#include "runtime/session/inputs/weight_source.h"

#include "checkpoint/model_weights.h"
#include "comm/every_rank.h"
#include "runtime/session/inputs/weight_proof.h"

namespace zrun {
namespace {

// A full fine-tune takes its weights from the checkpoint, and reads base_model's only to tell which run this
// is. That is worth no download, unless the name on the Hub has changed.
bool compares_base_weights(const Config& config, const WeightSource& source, const ModelOrigin& origin,
                           Communicator& communicator) {
  const proto::Manifest& saved = source.checkpoint->manifest();
  if (origin.is_on_hub()) {
    return source.resumes_automatically && !setting_of(saved, base_weights_setting).empty() &&
           setting_of(saved, base_name_setting) != config.model.base_model.native();
  }
  return largest_of_all_ranks(communicator, has_weights(local_files(), origin.folder()) ? 0 : 1) == 0;
}

std::string inherited_digest(const Config& config, const proto::Manifest& saved, const ModelOrigin& origin) {
  const bool is_renamed =
      origin.is_on_hub() && setting_of(saved, base_name_setting) != config.model.base_model.native();
  return is_renamed ? "" : std::string(setting_of(saved, base_weights_setting));
}

void require_finite(const WeightProof& proof, std::string_view key) {
  if (proof.non_finite_tensor.empty()) return;
  throw SharedError(
      ExitStatus::bad_input,
      fmt::format("{} in {} has values that are not finite, and so would the result; download it "
                  "again, or start from an earlier checkpoint",
                  in_quotes(proof.non_finite_tensor), key));
}

// Collective.
void untie_head_if(bool is_apart, BaseModel& model, Communicator& communicator, const Notify& notify) {
  if (const std::optional<int> other = first_to_differ(communicator, is_apart ? "apart" : "")) {
    throw SharedError(
        ExitStatus::bad_input,
        fmt::format("rank {} differs from rank 0 in base_model's {}; give every host the same files", *other,
                    head_weight));
  }
  if (is_apart) model.untie_head(notify);
}

bool has_head(const proto::Manifest& saved) {
  return std::ranges::any_of(saved.tensors(),
                             [](const proto::TensorRecord& tensor) { return tensor.name() == head_weight; });
}

void open_saved_adapter(const Config& config, const Path& folder, WeightSource& source,
                        const WeightFiles& base, TunedModel& model, Communicator& communicator,
                        Feedback& feedback) {
  WeightFiles adapter = make_on_every_rank(communicator, [&] {
    if (!source.checkpoint && !config.adapter.allow_other_base) {
      require_trained_on(local_files(), folder, base, [&] { return source.base_digest; });
    }
    if (model.saved_adapter) model.saved_adapter->check_against(base.shapes(), feedback.notify);
    return model.take_saved_adapter();
  });
  const WeightProof proof = prove_same_weights(adapter, "lora_model_dir", communicator, feedback);
  source.adapter_digest = proof.digest;
  if (source.checkpoint) return;
  require_finite(proof, "lora_model_dir");
  source.model = std::move(adapter);
}

}  // namespace

WeightFiles open_weights_and_settle_head(BaseModel& model, Communicator& communicator, const Notify& notify) {
  WeightFiles weights = make_on_every_rank(communicator, [&] { return model.open_weights(); });
  const bool is_apart = make_on_every_rank(communicator, [&] { return model.must_untie_head(weights); });
  untie_head_if(is_apart, model, communicator, notify);
  return weights;
}

WeightSource open_weight_source(const Config& config, WeightSource source, const ModelOrigin& origin,
                                TunedModel& model, Communicator& communicator, Feedback& feedback) {
  // The steps that follow are collective, and depend on these.
  const std::string choices = fmt::format("{} {} {} {}", config.model.reinit_weights, config.adapter.enabled,
                                          config.adapter.model_dir.has_value(), source.checkpoint != nullptr);
  if (const std::optional<int> other = first_to_differ(communicator, choices)) {
    throw SharedError(ExitStatus::bad_input,
                      fmt::format("rank {} differs from rank 0 in reinit_weights, adapter, lora_model_dir or "
                                  "the checkpoint; give every host the same config, model and data",
                                  *other));
  }
  // A full fine-tune resumes with the head that it had, and may not have base_model's weights at hand.
  const bool checkpoint_is_model = source.checkpoint && !config.adapter.enabled;
  if (checkpoint_is_model) {
    untie_head_if(model.spec.tied_embedding && has_head(source.checkpoint->manifest()), model, communicator,
                  feedback.notify);
  }
  if (!source.awaited_address.empty()) {
    if (source.checkpoint->manifest().weights_only()) throw AnotherRunOnHub(config, "save_only_model");
    const bool fits = source.checkpoint->difference_from(model.parameters.layout.tensors()).empty();
    if (largest_of_all_ranks(communicator, fits ? 1 : 0) == 0) throw AnotherRunOnHub(config, "its tensors");
  }
  on_every_rank(communicator, [&] {
    if (source.checkpoint) source.checkpoint->require(model.parameters.layout.tensors());
  });
  if (config.model.reinit_weights) {
    source.base_digest = "random";
    return source;
  }
  if (checkpoint_is_model && !compares_base_weights(config, source, origin, communicator)) {
    source.base_digest = inherited_digest(config, source.checkpoint->manifest(), origin);
    return source;
  }
  origin.fetch_weights(communicator, feedback);
  WeightFiles weights = checkpoint_is_model
                            ? make_on_every_rank(communicator, [&] { return model.open_weights(); })
                            : open_weights_and_settle_head(model, communicator, feedback.notify);
  const WeightProof proof = prove_same_weights(weights, "base_model", communicator, feedback);
  source.base_digest = proof.digest;
  if (config.adapter.enabled) {
    if (const std::optional<Path>& folder = config.adapter.model_dir) {
      open_saved_adapter(config, *folder, source, weights, model, communicator, feedback);
    }
    source.base = std::move(weights);
  } else if (!source.checkpoint) {
    require_finite(proof, "base_model");
    source.model = std::move(weights);
  }
  return source;
}

}  // namespace zrun
