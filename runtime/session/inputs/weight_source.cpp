#include "runtime/session/inputs/weight_source.h"

#include "checkpoint/model_weights.h"
#include "comm/every_rank.h"
#include "runtime/session/inputs/tuning.h"
#include "runtime/session/inputs/weight_check.h"

namespace zrun {
namespace {

bool is_renamed_on_hub(const Config& config, const proto::Manifest& saved, const ModelOrigin& origin) {
  return origin.is_on_hub() && setting_of(saved, base_name_setting) != config.model.base_model.native();
}

// A full fine-tune takes its weights from the checkpoint, and reads base_model's only to tell which run this
// is. That is not worth a download, unless the name on the Hub has changed.
bool compares_base_weights(const Config& config, const WeightSource& source, const ModelOrigin& origin,
                           JobControl& job) {
  const proto::Manifest& saved = source.checkpoint->manifest();
  if (origin.is_on_hub()) {
    return source.resumes_automatically && !setting_of(saved, base_weights_setting).empty() &&
           is_renamed_on_hub(config, saved, origin);
  }
  return largest_of_all_ranks(job, has_weights(local_files(), origin.folder()) ? 0 : 1) == 0;
}

void require_finite(const WeightCheck& check, std::string_view key) {
  if (check.non_finite_tensor.empty()) return;
  throw SharedError(ExitStatus::bad_input,
                    "{} in {} has values that are not finite, and so would the result; download it "
                    "again, or start from an earlier checkpoint",
                    in_quotes(check.non_finite_tensor), key);
}

void open_saved_adapter(const Config& config, const Path& folder, WeightSource& source,
                        const WeightFiles& base, TunedModel& model, JobControl& job, Feedback& feedback) {
  WeightFiles adapter = make_on_every_rank(job, [&] {
    if (!source.checkpoint && !config.adapter.allow_other_base) {
      require_trained_on(local_files(), folder, base, [&] { return source.base_digest; });
    }
    if (model.saved_adapter) model.saved_adapter->check_against(base.shapes(), feedback.notify);
    return model.take_saved_adapter();
  });
  const WeightCheck check = check_weights(adapter, "lora_model_dir", job, feedback);
  source.adapter_digest = check.digest;
  if (source.checkpoint) return;
  require_finite(check, "lora_model_dir");
  source.model = std::move(adapter);
}

}  // namespace

void untie_head_if(bool is_untied, BaseModel& model, JobControl& job, const Notify& notify) {
  if (const std::optional<int> other = first_to_differ(job, is_untied ? "untied" : "")) {
    throw SharedError(ExitStatus::bad_input,
                      "rank {} differs from rank 0 in base_model's {}; give every host the same files",
                      *other, head_weight);
  }
  if (is_untied) model.untie_head(notify);
}

WeightSource open_weight_source(const Config& config, WeightSource source, const ModelOrigin& origin,
                                TunedModel& model, JobControl& job, Feedback& feedback) {
  const bool checkpoint_is_model = source.checkpoint && !config.adapter.enabled;
  if (config.model.reinit_weights) {
    source.base_digest = "random";
    return source;
  }
  if (checkpoint_is_model && !compares_base_weights(config, source, origin, job)) {
    const proto::Manifest& saved = source.checkpoint->manifest();
    source.base_digest =
        is_renamed_on_hub(config, saved, origin) ? "" : setting_of(saved, base_weights_setting);
    return source;
  }
  origin.fetch_weights(job, feedback);
  const WeightFiles weights = make_on_every_rank(job, [&] { return model.open_weights(); });
  if (!checkpoint_is_model) {
    const bool is_untied = make_on_every_rank(job, [&] { return model.must_untie_head(weights); });
    untie_head_if(is_untied, model, job, feedback.notify);
  }
  const WeightCheck check = check_weights(weights, "base_model", job, feedback);
  source.base_digest = check.digest;
  if (config.adapter.enabled) {
    on_every_rank(job, [&] { require_stored_quantization(model, weights); });
    if (const std::optional<Path>& folder = config.adapter.model_dir) {
      open_saved_adapter(config, *folder, source, weights, model, job, feedback);
    }
    source.base = model.resized(weights);
    model.companion_files[std::string(base_fingerprint_name)] =
        model.resizing ? resized_base_record(source.base_digest, *model.resizing)
                       : base_record(source.base_digest);
  } else if (!source.checkpoint) {
    require_finite(check, "base_model");
    source.model = model.resized(weights);
  }
  return source;
}

}  // namespace zrun
