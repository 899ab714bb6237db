#include "runtime/config/config_checks.h"

#include <fmt/ranges.h>

namespace zrun {
namespace {

void check_lora_keys(const Config& config, std::vector<std::string>& faults) {
  const AdapterSection& lora = config.adapter;
  if (!config.adapter.enabled) {
    if (lora.model_dir) faults.emplace_back("lora_model_dir needs adapter: lora");
    return;
  }
  if (config.model.reinit_weights) {
    faults.emplace_back(
        "an adapter is of no use without its model, which reinit_weights would draw and never save; remove "
        "one");
  }
  if (lora.model_dir) return;
  if (!lora.rank || !lora.alpha) faults.emplace_back("adapter: lora needs lora_r and lora_alpha");
  if (!lora.targets_linear && lora.target_modules.empty()) {
    faults.emplace_back("adapter: lora needs lora_target_linear: true, or lora_target_modules");
  }
}

void check_resolved_keys(const Config& config, const GivenKeys& given, std::vector<std::string>& faults) {
  // A flag that names another base_model leaves these behind.
  const auto base = given.find("base_model");
  for (const char* key : {"base_model_config", "tokenizer_config"}) {
    const auto own = given.find(key);
    if (own == given.end() || base == given.end() || base->second.is_flag ||
        own->second.value.path() == config.model.base_model) {
      continue;
    }
    faults.push_back(fmt::format(
        "{} other than base_model is not supported; copy its files into the model's folder", key));
  }
  if (given.contains("batch_size") && !config.batch.gradient_accumulation_steps &&
      !config.batch.global_batch_size) {
    faults.emplace_back(
        "batch_size is not supported alone; set gradient_accumulation_steps or global_batch_size");
  }
}

// axolotl's rule: a share of the whole run. With one or fewer in it, only the last step is due.
void apply_per_epoch(std::optional<int64_t> per_epoch, double epochs, std::optional<double>& steps) {
  constexpr double never = 1e12;
  if (!per_epoch) return;
  const double share = 1 / (static_cast<double>(*per_epoch) * epochs);
  steps = share < 1 ? share : never;
}

// Wherever the two keys stand in the file. Only a flag takes it back.
void apply_checkpoint_offloading(Config& config, const GivenKeys& given) {
  const auto checkpointing = given.find("gradient_checkpointing");
  if (checkpointing == given.end() || !checkpointing->second.value.is("offload")) return;
  const auto own = given.find("activation_offloading");
  if (own != given.end() && own->second.is_flag) return;
  if (!std::exchange(config.model.activation_offloading, true) && own != given.end()) {
    config.notices.emplace_back(
        "gradient_checkpointing: offload overrules activation_offloading: false; for no offloading, set "
        "gradient_checkpointing: true");
  }
}

void add_lora_notices(Config& config) {
  const AdapterSection& lora = config.adapter;
  if (!config.adapter.enabled &&
      (lora.rank || lora.alpha || lora.targets_linear || !lora.target_modules.empty() || lora.plus_ratio)) {
    config.notices.emplace_back(
        "without adapter: lora, the LoRA keys have no effect, and all weights are trained");
  }
  if (config.adapter.enabled && lora.plus_ratio &&
      std::exchange(config.optimizer.adamw.weight_decay, 0) > 0) {
    config.notices.emplace_back("LoRA+ has no weight decay, as in PEFT, so weight_decay has no effect");
  }
}

}  // namespace

std::vector<std::string> faults_between_keys(const Config& config, const GivenKeys& given,
                                             RequiredKeys required) {
  std::vector<std::string> faults;
  const auto refuse_if = [&](bool holds, std::string text) {
    if (holds) faults.push_back(std::move(text));
  };
  refuse_if(config.optimizer.warmup_steps > 0 && config.optimizer.warmup_ratio > 0,
            "set warmup_steps or warmup_ratio, not both");
  refuse_if(config.saving.save_strategy == SaveStrategy::steps && !config.saving.save_steps &&
                !config.saving.saves_per_epoch,
            "save_strategy: steps needs save_steps");
  refuse_if(config.batch.micro_batch_size * config.data.sequence_len > max_micro_batch_tokens,
            fmt::format("micro_batch_size times sequence_len is over the limit of {}; lower one",
                        max_micro_batch_tokens));
  refuse_if(config.saving.save_only_model && config.saving.auto_resume_from_checkpoints,
            "no run can resume from the checkpoints of save_only_model; remove it, or "
            "auto_resume_from_checkpoints");
  const auto shuffles_each = given.find("shuffle_before_merging_datasets");
  refuse_if(
      shuffles_each != given.end() && !shuffles_each->second.value.is_off() &&
          !config.data.shuffle_merged_datasets,
      "shuffle_before_merging_datasets is not supported without shuffle_merged_datasets; shuffle the files "
      "themselves, or set shuffle_merged_datasets: true");
  if (required != RequiredKeys::for_merging) check_lora_keys(config, faults);
  check_resolved_keys(config, given, faults);
  return faults;
}

void settle_config(Config& config, const GivenKeys& given, const std::vector<std::string>& idle_keys) {
  const auto note_if = [&](bool holds, std::string text) {
    if (holds) config.notices.push_back(std::move(text));
  };
  apply_checkpoint_offloading(config, given);
  note_if(!idle_keys.empty(),
          fmt::format("these keys have no effect in zrun: {}", fmt::join(idle_keys, ", ")));
  note_if(config.optimizer.lr_scheduler == ScheduleKind::constant &&
              (config.optimizer.warmup_steps > 0 || config.optimizer.warmup_ratio > 0),
          "lr_scheduler: constant has no warm-up; use constant_with_warmup for one");
  note_if(config.sharding.names_8bit_optimizer && config.state_type() != DType::int8,
          fmt::format("optimizer names 8-bit state, but optimizer_state decides: it is {}",
                      type_name(config.state_type())));
  note_if(config.model.activation_offloading && !config.model.gradient_checkpointing,
          "activation_offloading moves only the layers' inputs, so it saves little without "
          "gradient_checkpointing");
  note_if(config.logging.eval_steps && config.data.val_set_size == 0,
          "eval_steps has no effect without val_set_size");
  note_if(config.saving.save_steps && config.saving.save_strategy == SaveStrategy::epoch,
          "save_steps has no effect with save_strategy: epoch");
  note_if(config.saving.saves_per_epoch && config.saving.save_steps,
          "saves_per_epoch has no effect beside save_steps");
  note_if(config.logging.evals_per_epoch && config.logging.eval_steps,
          "evals_per_epoch has no effect beside eval_steps");
  if (!given.contains("save_steps")) {
    apply_per_epoch(config.saving.saves_per_epoch, config.batch.num_epochs, config.saving.save_steps);
  }
  if (!given.contains("eval_steps")) {
    apply_per_epoch(config.logging.evals_per_epoch, config.batch.num_epochs, config.logging.eval_steps);
  }
  add_lora_notices(config);
}

}  // namespace zrun
