#include "runtime/config/unknown_keys.h"

#include <fmt/ranges.h>

#include <array>

#include "core/text.h"

namespace zrun {
namespace {

// Each line has a real key, and then the names that the Trainer, TRL, PEFT, LLaMA-Factory, torchtune or habit
// give it. Only keys that change what a run computes or keeps are listed.
constexpr auto synonyms = std::to_array<std::string_view>({
    "base_model model model_name model_id model_path model_name_or_path base_model_name base_model_path "
    "base_model_name_or_path pretrained_model pretrained_model_name_or_path",
    "tokenizer_config tokenizer tokenizer_name tokenizer_path tokenizer_name_or_path",
    "datasets dataset_name dataset_path data_path train_file train_data train_dataset train_datasets",
    "test_datasets eval_dataset eval_datasets val_dataset val_datasets validation_dataset "
    "validation_datasets validation_file",
    "val_set_size val_size validation_size validation_split validation_split_percentage val_split val_ratio "
    "eval_split test_size",
    "sequence_len cutoff_len sequence_length seq_len seq_length max_len max_length max_seq_len "
    "max_seq_length max_sequence_len max_sequence_length model_max_length block_size context_length",
    "sample_packing packing packed neat_packing",
    "chat_template template prompt_template",
    "train_on_inputs train_on_prompt",
    "special_tokens eos_token bos_token pad_token unk_token",
    "tokens new_tokens added_tokens additional_special_tokens",
    "num_epochs epochs epoch n_epochs max_epochs train_epochs num_train_epochs",
    "max_steps steps num_steps total_steps train_steps training_steps max_train_steps num_training_steps "
    "max_iters iters",
    "micro_batch_size per_device_train_batch_size per_device_batch_size per_gpu_train_batch_size "
    "train_micro_batch_size_per_gpu train_batch_size",
    "global_batch_size total_batch_size effective_batch_size",
    "gradient_accumulation_steps gradient_accumulation accumulation_steps grad_accum grad_accum_steps "
    "grad_accumulation_steps accumulate_grad_batches",
    "learning_rate lr max_lr peak_lr",
    "lr_scheduler scheduler scheduler_type lr_scheduler_type lr_schedule",
    "cosine_min_lr_ratio min_lr min_lr_ratio min_lr_rate min_learning_rate",
    "warmup_steps warmup num_warmup_steps lr_warmup_steps warmup_iters",
    "warmup_ratio lr_warmup_ratio warmup_proportion",
    "optimizer optim optimizer_type",
    "adam_beta1 beta1 betas adam_betas",
    "adam_beta2 beta2",
    "adam_epsilon adam_eps eps epsilon",
    "weight_decay wd adam_weight_decay",
    "max_grad_norm gradient_clipping grad_clip gradient_clip gradient_clip_val clip_grad clip_grad_norm "
    "grad_norm_clip max_gradient_norm",
    "seed random_seed random_state",
    "adapter lora qlora use_lora use_qlora use_peft lora_config peft_config peft_type finetuning_type",
    "lora_r r lora_rank lora_dim",
    "lora_target_modules target_modules lora_target lora_targets lora_modules",
    "lora_modules_to_save modules_to_save additional_target",
    "lora_model_dir adapter_path adapter_name_or_path lora_path",
    "peft_use_rslora use_rslora",
    "peft_use_dora use_dora",
    "load_in_4bit use_4bit quantization_bit",
    "bnb_config_kwargs bnb_config quantization_config",
    "neftune_noise_alpha neftune_alpha neft_alpha",
    "early_stopping_patience early_stopping patience",
    "output_dir output_path out_dir save_dir checkpoint_dir",
    "save_steps save_every save_interval checkpointing_steps",
    "resume_from_checkpoint resume resume_from",
    "auto_resume_from_checkpoints auto_resume",
    "deepspeed deepspeed_config ds_config",
    "hub_model_id hub_repo_id push_to_hub_model_id",
});

// Swapping two neighbouring letters counts as one edit.
bool is_within_edits(std::string_view from, std::string_view to, size_t edits) {
  const auto common = static_cast<size_t>(std::ranges::mismatch(from, to).in1 - from.begin());
  from.remove_prefix(common);
  to.remove_prefix(common);
  if (from.empty() || to.empty()) return from.size() + to.size() <= edits;
  if (edits == 0) return false;
  const auto matches_after = [&](size_t from_letters, size_t to_letters) {
    return is_within_edits(from.substr(from_letters), to.substr(to_letters), edits - 1);
  };
  const bool is_swapped = from.size() > 1 && to.size() > 1 && from[0] == to[1] && from[1] == to[0];
  return matches_after(1, 1) || matches_after(1, 0) || matches_after(0, 1) ||
         (is_swapped && matches_after(2, 2));
}

// Makes maxSeqLength, max-seq-length and max_seq_length the same.
std::string letters_of(std::string_view name) {
  std::string letters = to_lower_ascii(name);
  std::erase_if(letters, [](char letter) { return letter == '_' || letter == '-' || letter == ' '; });
  return letters;
}

}  // namespace

std::optional<std::string_view> meant_key(std::string_view name, std::span<const std::string_view> known) {
  const std::string letters = letters_of(name);
  const auto is_same = [&](std::string_view other) { return letters_of(other) == letters; };
  if (const auto key = std::ranges::find_if(known, is_same); key != known.end()) return *key;
  for (const std::string_view line : synonyms) {
    const std::vector<std::string_view> names = split_names(line);
    if (is_among(names.front(), known) && std::ranges::any_of(names, is_same)) return names.front();
  }
  const std::string lowered = to_lower_ascii(name);
  for (const size_t edits : {1, 2}) {
    for (const std::string_view key : known) {
      // Two edits turn any two letters into any others.
      if (edits < std::max(key.size(), name.size()) && is_within_edits(lowered, key, edits)) return key;
    }
  }
  return std::nullopt;
}

void refuse_if_meant_to_count(const ConfigValue& value) {
  const std::string& name = value.key();
  // Many configs have a name of their own at the top.
  if (name != "name" && std::ranges::count(dataset_keys(), name, &Key<DatasetEntry>::name) > 0) {
    throw InputError("unknown key {}; it belongs to a dataset, so indent it under an entry of datasets",
                     in_quotes(name));
  }
  if (meant_key(name, known_key_names())) reject_unknown_key(name);
  if (!value.node().IsMap()) return;
  for (const auto& member : value.node()) {
    const Key<Config>* key = find_config_key(member.first.Scalar());
    if (key == nullptr) continue;
    throw InputError("unknown key {}; the {} inside it counts only at the top level, so move it there",
                     in_quotes(name), key->name);
  }
}

void LeftoverKeys::add(std::string_view name, std::string place) {
  constexpr size_t max_leftover_keys = 100;
  if (places_.size() == max_leftover_keys) {
    throw InputError("unknown key {}, after {} others; docs/configuration.md lists the keys", in_quotes(name),
                     max_leftover_keys);
  }
  quoted_names_.push_back(in_quotes(name));
  places_.push_back(std::move(place));
}

void LeftoverKeys::report(Config& config, std::vector<std::string>& errors) const {
  if (places_.empty()) return;
  if (!config.strict) {
    config.warnings.push_back(
        fmt::format("these keys are unknown, and have no effect: {}", fmt::join(quoted_names_, ", ")));
    return;
  }
  for (size_t i = 0; i < places_.size(); ++i) {
    errors.push_back(
        fmt::format("{}: unknown key {}, which strict: true refuses; docs/configuration.md lists the keys",
                    places_[i], quoted_names_[i]));
  }
}

}  // namespace zrun
