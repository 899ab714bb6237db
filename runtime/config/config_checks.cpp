#include "runtime/config/config_checks.h"

#include <fmt/ranges.h>

#include "data/chat/templates.h"
#include "runtime/config/dataset_types.h"
#include "runtime/config/evaluation_keys.h"
#include "runtime/config/streaming_keys.h"

namespace zrun {
namespace {

bool is_given_as_true(const GivenKeys& given, std::string_view name) {
  const GivenKey* const key = find_unless_off(given, name);
  return key != nullptr && key->value.is_on();
}

void check_lora_keys(const Config& config, std::vector<std::string>& errors) {
  const AdapterSection& lora = config.adapter;
  if (!config.adapter.enabled) {
    if (lora.model_dir) errors.emplace_back("lora_model_dir needs adapter: lora");
    if (lora.quantized_type()) {
      errors.emplace_back(
          "load_in_4bit and load_in_8bit need adapter: lora, because quantized weights cannot be trained");
    }
    return;
  }
  if (lora.load_in_8bit && (lora.is_qlora || lora.load_in_4bit == true)) {
    errors.emplace_back(
        "load_in_8bit contradicts adapter: qlora and load_in_4bit; for 8 bits, use adapter: lora without "
        "load_in_4bit");
  } else if (lora.is_qlora && lora.load_in_4bit == false) {
    errors.emplace_back("adapter: qlora needs load_in_4bit: true; for a 16-bit base, use adapter: lora");
  }
  if (!config.model.unfrozen_parameters.empty()) {
    errors.emplace_back(
        "unfrozen_parameters is for training without an adapter; list those modules in lora_modules_to_save");
  }
  if (config.model.reinit_weights) {
    errors.emplace_back(
        "adapter: lora cannot be combined with reinit_weights, because the random base weights would never "
        "be saved; pretrain the whole model first, and then tune an adapter on it");
  }
  if (lora.model_dir) return;
  if (!lora.rank || !lora.alpha) errors.emplace_back("adapter: lora needs lora_r and lora_alpha");
  if (!lora.targets_linear && lora.target_modules.empty()) {
    errors.emplace_back("adapter: lora needs lora_target_linear: true, or lora_target_modules");
  }
}

void check_resolved_keys(const Config& config, const GivenKeys& given, std::vector<std::string>& errors) {
  // If the command line overrides base_model, these keys still name the old model.
  const auto base = given.find("base_model");
  for (const char* key : {"base_model_config", "tokenizer_config"}) {
    const auto own = given.find(key);
    if (own == given.end() || base == given.end() || base->second.is_override ||
        own->second.value.path() == config.model.base_model) {
      continue;
    }
    errors.push_back(fmt::format(
        "{} other than base_model is not supported; copy its files into the model's folder", key));
  }
  if (given.contains("batch_size") && !config.batch.gradient_accumulation_steps &&
      !config.batch.global_batch_size) {
    errors.emplace_back(
        "batch_size is not supported alone; set gradient_accumulation_steps or global_batch_size");
  }
  if (given.contains("push_to_hub") && !is_given_as_true(given, "push_to_hub") &&
      !config.publishing.hub_model_id.empty()) {
    errors.emplace_back(
        "push_to_hub is false, but hub_model_id uploads the run; set push_to_hub: true to upload it, or "
        "leave hub_model_id empty to keep it local");
  }
}

// In axolotl, each of these asks for 16-bit weights even beside bf16: false.
void apply_16_bit_keys(Config& config, const GivenKeys& given) {
  config.model.bf16 |= is_given_as_true(given, "bfloat16");
  for (const char* key : {"fp16", "float16"}) {
    if (is_given_as_true(given, key)) return replace_fp16_with_bf16(config, key);
  }
}

// As in axolotl, the interval becomes a fraction of the whole run. If that is 1 or more, only the last step
// is due.
void apply_per_epoch(std::optional<int64_t> per_epoch, double epochs, std::optional<double>& steps) {
  constexpr double never = 1e12;
  if (!per_epoch) return;
  const double fraction = 1 / (static_cast<double>(*per_epoch) * epochs);
  steps = fraction < 1 ? fraction : never;
}

// gradient_checkpointing: offload wins in any order of the keys. Only the command line can override it.
void apply_checkpoint_offloading(Config& config, const GivenKeys& given) {
  const auto checkpointing = given.find("gradient_checkpointing");
  if (checkpointing == given.end() || checkpointing->second.value.as_flag()) return;
  const auto own = given.find("activation_offloading");
  if (own != given.end() && own->second.is_override) return;
  if (!std::exchange(config.model.activation_offloading, true) && own != given.end()) {
    config.notices.emplace_back(
        "gradient_checkpointing: offload overrides activation_offloading: false; for no offloading, set "
        "gradient_checkpointing: true");
  }
}

void add_lora_notices(Config& config) {
  const AdapterSection& lora = config.adapter;
  if (!config.adapter.enabled &&
      (lora.rank || lora.alpha || lora.targets_linear || !lora.target_modules.empty() || lora.plus_ratio ||
       !lora.modules_to_save.empty() || !lora.token_rows.empty())) {
    config.notices.emplace_back(
        "without adapter: lora, the LoRA keys have no effect, and all weights are trained");
  }
  if (config.adapter.enabled && lora.plus_ratio &&
      std::exchange(config.optimizer.adamw.weight_decay, 0) > 0) {
    config.notices.emplace_back("LoRA+ has no weight decay, as in PEFT, so weight_decay has no effect");
  }
}

}  // namespace

void replace_fp16_with_bf16(Config& config, std::string_view key) {
  config.model.bf16 = true;
  config.notices.push_back(fmt::format(
      "{} is true, but zrun trains in bf16 instead, which has the same size and needs no loss scaling", key));
}

std::vector<std::string> find_conflicts(const Config& config, const GivenKeys& given, RequiredKeys required) {
  std::vector<std::string> errors;
  const auto refuse_if = [&](bool holds, std::string text) {
    if (holds) errors.push_back(std::move(text));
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
            "auto_resume_from_checkpoints needs the optimizer state, which save_only_model leaves out; turn "
            "one of the two off");
  refuse_if(
      find_unless_off(given, "shuffle_before_merging_datasets") != nullptr &&
          !config.data.shuffle_merged_datasets,
      "shuffle_before_merging_datasets is not supported without shuffle_merged_datasets; shuffle the files "
      "themselves, or set shuffle_merged_datasets: true");
  if (required != RequiredKeys::for_merging) check_lora_keys(config, errors);
  check_resolved_keys(config, given, errors);
  check_streaming_keys(config, given, errors);
  return errors;
}

std::optional<TemplateText> TemplateChoice::text() const {
  if (name == "jinja" && !jinja) throw InputError("chat_template: jinja needs chat_template_jinja");
  if (name.empty() || name == "jinja") return jinja;
  if (jinja) {
    throw InputError(
        "chat_template: {} leaves chat_template_jinja unused; write chat_template: jinja, or remove "
        "chat_template_jinja",
        name);
  }
  return name == "tokenizer_default" ? std::nullopt : std::optional(named_template(name));
}

void append_dataset(Config& config, DatasetEntry entry) {
  settle_dataset_keys(entry, config);
  DatasetSource& source = entry.source;
  source.train_on_inputs = config.data.train_on_inputs;
  source.drops_long_rows = config.data.excess_length_strategy == ExcessLength::drop;
  source.chat.eot_tokens = config.data.eot_tokens;
  source.chat.template_variables = config.data.chat_template_kwargs;
  // axolotl writes this name into every dataset of a resolved config, even one that has its own template.
  if (entry.chat_template.name == "tokenizer_default") entry.chat_template.name.clear();
  source.chat.own_template = entry.chat_template.text();
  if (!source.chat.own_template) source.chat.own_template = config.data.chat_template.text();
  std::vector<DatasetSource>& list = entry.is_for_testing ? config.data.test_datasets : config.data.datasets;
  for (const std::string& subset : entry.subsets) {
    source.subset = subset;
    for (const Split& split : entry.splits) list.emplace_back(source).split = split;
  }
}

void resolve_settings(Config& config, const GivenKeys& given, std::vector<std::string> without_effect) {
  const auto note_if = [&](bool holds, std::string text) {
    if (holds) config.notices.push_back(std::move(text));
  };
  apply_checkpoint_offloading(config, given);
  apply_16_bit_keys(config, given);
  if (is_given_as_true(given, "push_to_hub") && config.publishing.hub_model_id.empty()) {
    config.warnings.emplace_back(
        "push_to_hub uploads nothing, as in axolotl; set hub_model_id to publish the run");
  }
  if (config.model.neftune_noise_alpha > 0) std::erase(without_effect, "pad_to_sequence_len");
  note_if(!without_effect.empty(),
          fmt::format("these keys have no effect in zrun: {}", fmt::join(without_effect, ", ")));
  note_if(config.optimizer.lr_scheduler == ScheduleKind::constant &&
              (config.optimizer.warmup_steps > 0 || config.optimizer.warmup_ratio > 0),
          "lr_scheduler: constant has no warm-up; use constant_with_warmup for one");
  note_if(config.sharding.names_8bit_optimizer && config.state_type() != DType::int8,
          fmt::format("optimizer_state: {} overrides the 8-bit state that optimizer selects",
                      type_name(config.state_type())));
  note_if((config.data.sample_packing || config.data.streaming) &&
              std::exchange(config.data.group_by_length, false),
          "group_by_length has no effect with sample_packing or streamed data");
  note_if(config.model.activation_offloading && !config.model.gradient_checkpointing,
          "activation_offloading moves only the layers' inputs, so it saves little without "
          "gradient_checkpointing");
  note_if(config.model.tiled_mlp_num_shards > 0 &&
              !config.model.tiled_mlp.value_or(config.batch.chooses_micro_batch_size),
          "tiled_mlp_num_shards has no effect without tiled_mlp: true");
  note_if(config.sharding.hybrid_sharding && config.sharding.zero_stage < 3,
          "hybrid_sharding has no effect below zero_stage 3, where every rank has all the weights");
  resolve_evaluation_settings(config);
  note_if(config.saving.save_steps && config.saving.save_strategy == SaveStrategy::epoch,
          "save_steps has no effect with save_strategy: epoch");
  note_if(config.saving.saves_per_epoch && config.saving.save_steps,
          "saves_per_epoch has no effect when save_steps is set");
  note_if(config.logging.evals_per_epoch && config.logging.eval_steps,
          "evals_per_epoch has no effect when eval_steps is set");
  if (!given.contains("save_steps")) {
    apply_per_epoch(config.saving.saves_per_epoch, config.batch.num_epochs, config.saving.save_steps);
  }
  if (!given.contains("eval_steps")) {
    apply_per_epoch(config.logging.evals_per_epoch, config.batch.num_epochs, config.logging.eval_steps);
  }
  add_lora_notices(config);
  note_if(
      config.model.layer_offloading && !config.adapter.enabled && config.model.unfrozen_parameters.empty(),
      "layer_offloading has no effect, because no weights are frozen");
  if (config.data.sample_packing) {
    config.model.neftune_length = config.batch.micro_batch_size * config.data.sequence_len;
  } else if (find_unless_off(given, "pad_to_sequence_len") != nullptr) {
    config.model.neftune_length = config.data.sequence_len;
  }
}

}  // namespace zrun
