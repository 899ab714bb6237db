#include "runtime/session/inputs/tuned_model.h"

#include <fmt/ranges.h>

#include "checkpoint/model_files.h"
#include "model/parameters.h"
#include "runtime/session/inputs/tokenizer_companions.h"
#include "runtime/session/inputs/tuning.h"
#include "runtime/session/inputs/vocabulary.h"

namespace zrun {
namespace {

struct ChosenAdapter {
  AdapterConfig config;
  std::vector<std::string> targets;
  bool targets_all = false;
  std::optional<AdapterFiles> saved;
};

[[noreturn]] void refuse_contradiction(const Path& folder, const std::string& difference) {
  throw InputError(
      "the adapter in lora_model_dir {} has {}; to train it further, give that key the adapter's value, or "
      "for a new adapter leave out lora_model_dir",
      folder.string(), difference);
}

// An adapter that is trained further keeps its rank, its scale and its modules.
ChosenAdapter choose_adapter(const AdapterSection& keys) {
  if (!keys.model_dir) {
    return {{keys.rank.value_or(0), keys.alpha.value_or(0), keys.dropout.value_or(0),
             keys.rank_stabilized.value_or(false), keys.modules_to_save, keys.token_rows},
            keys.target_modules,
            keys.targets_linear};
  }
  AdapterFiles saved(local_files(), *keys.model_dir);
  saved.require_trainable();
  AdapterConfig& config = saved.config;
  const auto require_same = [&](std::string_view key, const auto& given, auto own) {
    if (given && *given != own) {
      refuse_contradiction(saved.folder, fmt::format("{} {}, not {}", key, own, *given));
    }
  };
  require_same("lora_r", keys.rank, config.rank);
  require_same("lora_alpha", keys.alpha, config.alpha);
  require_same("peft_use_rslora", keys.rank_stabilized, config.rank_stabilized);
  const auto as_set = [](const std::vector<std::string>& names) {
    return std::set(names.begin(), names.end());
  };
  if (!keys.modules_to_save.empty() && as_set(keys.modules_to_save) != as_set(config.modules_to_save)) {
    refuse_contradiction(saved.folder, "other modules than lora_modules_to_save names");
  }
  if (!keys.token_rows.empty() && keys.token_rows != config.token_rows) {
    refuse_contradiction(saved.folder, "other tokens than peft_trainable_token_indices names");
  }
  config.dropout = keys.dropout.value_or(config.dropout);
  return {config, saved.modules, false, std::move(saved)};
}

void require_same_targets(const AdapterSection& keys, const TunedModel& model, const AdapterFiles& saved) {
  if (!keys.targets_linear && keys.target_modules.empty()) return;
  DecoderSpec named = model.spec;
  named.lora = {.rank = saved.config.rank,
                .targets_all = keys.targets_linear,
                .targets = expand_lora_targets(keys.target_modules, model.parameters),
                .saved = saved.config.modules_to_save};
  const std::vector<std::string> own = adapted_modules(model.parameters);
  if (adapted_modules(DecoderParameters(named)) == own) return;
  constexpr size_t most_named = 8;
  refuse_contradiction(saved.folder,
                       fmt::format("other modules than {} names: {}{}",
                                   keys.targets_linear ? "lora_target_linear" : "lora_target_modules",
                                   fmt::join(std::span(own).first(std::min(own.size(), most_named)), ", "),
                                   own.size() > most_named ? " and more" : ""));
}

void add_adapter(const Config& config, TunedModel& model) {
  auto [adapter, targets, targets_all, saved] = choose_adapter(config.adapter);
  model.spec.lora = LoraSpec{.rank = adapter.rank,
                             .scale = adapter.scale(),
                             .dropout = adapter.dropout,
                             .b_learning_rate_factor = config.adapter.plus_ratio.value_or(1),
                             .targets_all = targets_all,
                             .targets = expand_lora_targets(targets, model.parameters),
                             .saved = adapter.modules_to_save,
                             .token_rows = adapter.token_rows};
  model.parameters = DecoderParameters(model.spec);
  if (saved) require_same_targets(config.adapter, model, model.saved_adapter.emplace(std::move(*saved)));
  model.companion_files[std::string(adapter_config_name)] =
      adapter.json(config.model.base_model.string(), adapted_modules(model.parameters));
}

// The vocabulary must have its final size.
void choose_what_is_trained(const Config& config, TunedModel& model, const Notify& notify) {
  model.spec.quantization = choose_quantization(config.adapter, model, notify);
  model.spec.unfrozen = find_unfrozen(config.model.unfrozen_parameters, model);
  model.spec.noise = {config.model.neftune_noise_alpha, config.model.neftune_length};
  if (config.adapter.enabled) return add_adapter(config, model);
  model.parameters = DecoderParameters(model.spec);
}

// PEFT takes the config, the code and the stop tokens from the base model. An adapter's own
// generation_config.json is for a merge, and for those who pass it to generate().
void leave_to_base_model(const std::vector<int32_t>& base_stops, TunedModel& model, const Notify& notify) {
  const auto is_new = [&](int32_t id) { return std::ranges::count(base_stops, id) == 0; };
  if (std::ranges::any_of(stop_token_ids({model.folder, &model.companion_files}), is_new)) {
    notify(
        note("base_model does not stop at all of this run's end tokens, and PEFT reads none from an "
             "adapter; "
             "merge the adapter, or give generate() its generation_config.json"));
  }
  std::erase_if(model.companion_files,
                [](const auto& file) { return file.first == config_name || is_remote_code(file.first); });
}

}  // namespace

TunedModel describe_tuned_model(const Config& config, const Path& folder, const Notify& notify) {
  TunedModel model(folder, config.model.weight_type());
  model.allow_positions(config.data.sequence_len, notify);
  const std::vector<int32_t> base_stops = stop_token_ids({folder, &model.companion_files});
  // The spec has been read by now, so a new pad_token_id does not change what is trained.
  adapt_tokenizer_files(config, folder, settle_vocabulary(config, model, notify), model.companion_files,
                        notify);
  choose_what_is_trained(config, model, notify);
  require_adapters_vocabulary(model);
  require_new_tokens_to_train(model, notify);
  if (config.adapter.enabled) leave_to_base_model(base_stops, model, notify);
  return model;
}

WeightFiles TunedModel::take_saved_adapter() {
  if (!saved_adapter) break_rule("an adapter that has not been taken");
  AdapterFiles saved = std::move(*saved_adapter);
  saved_adapter.reset();
  for (const TensorInfo& tensor : parameters.layout.tensors()) {
    const StoredTensor* stored = saved.weights.find(tensor.name);
    if (stored != nullptr && stored->shape == tensor.shape) continue;
    throw InputError(
        "the adapter in {} has no {} of the shape {}; set base_model to the model that it was trained on",
        saved.folder.string(), tensor.name, tensor.shape);
  }
  return std::move(saved.weights);
}

}  // namespace zrun
