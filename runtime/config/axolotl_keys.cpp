#include "runtime/config/axolotl_keys.h"

#include <array>

namespace zrun {
namespace {

// Both lists separate their names with spaces.
struct IgnoredKeys {
  ValueType type;
  std::string_view names;
};
struct UnsupportedKeys {
  std::string_view advice;
  std::string_view names;  // NAME=A|B also accepts the values A and B.
};

// These choose kernels, configure data loaders or trackers, are computed by axolotl, or tune a feature that
// another key turns on.
constexpr auto ignored_keys = std::to_array<IgnoredKeys>({
    {ValueType::flag,
     "chunked_cross_entropy comet_online cut_cross_entropy dataloader_pin_memory dataset_keep_in_memory "
     "ddp ddp_broadcast_buffers ddp_find_unused_parameters deepcompile eager_attention "
     "embeddings_skip_upcast eval_sample_packing experimental_skip_move_to_device flash_attention "
     "flash_attn_cross_entropy flash_attn_fuse_mlp flash_attn_fuse_qkv flash_attn_rms_norm "
     "flex_attention hf_mlflow_log_artifacts hf_use_auth_token "
     "include_tkps include_tokens_per_second is_falcon_derived_model is_llama_derived_model "
     "is_mistral_derived_model is_preprocess is_qwen_derived_model liger_cross_entropy "
     "liger_fused_linear_cross_entropy liger_glu_activation liger_layer_norm liger_rms_norm liger_rope "
     "liger_swiglu lora_embedding_kernel lora_mlp_kernel lora_o_kernel lora_on_cpu lora_qkv_kernel "
     "low_cpu_mem_usage pad_to_sequence_len pretrain_multipack_attn "
     "qgalore_proj_quant qlora_sharded_model_loading remove_unused_columns save_safetensors "
     "sdp_attention sdpa_varlen shuffle_before_merging_datasets skip_prepare_dataset "
     "tiled_mlp_use_original_mlp tokenizer_save_jinja_files tokenizer_use_fast trust_remote_code "
     "use_comet use_kernels use_otel_metrics use_trackio xformers_attention"},
    {ValueType::text,
     "attn_implementation axolotl_config_path comet_api_key comet_experiment_key comet_mode "
     "comet_project_name comet_workspace experts_implementation gpu_memory_limit lisa_layers_attribute "
     "merge_method model_config_type "
     "model_config_type_text model_type otel_metrics_host processor_config qgalore_proj_type "
     "ray_run_name relora_prune_method sample_packing_mp_start_method tokenizer_type "
     "torch_compile_backend torch_compile_mode trackio_project_name trackio_run_name trackio_space_id "
     "type_of_model wandb_log_model "
     "wandb_watch"},
    {ValueType::flag_or_auto, "batch_flattening torch_compile"},
    {ValueType::integer,
     "chunked_cross_entropy_num_chunks dataloader_num_workers dataloader_prefetch_factor "
     "dataset_num_proc dataset_processes ddp_bucket_cap_mb dion_rank_multiple_of eaft_k eval_batch_size "
     "eval_max_new_tokens eval_table_size fsdp_version gc_collect_steps gc_steps "
     "local_rank num_dataset_shards_to_save "
     "otel_metrics_port pad_to_multiple_of pretrain_multipack_buffer_size "
     "profiler_steps profiler_steps_start qgalore_gamma_proj qgalore_proj_bits qgalore_proj_group_size "
     "qgalore_queue_size qgalore_rank qgalore_update_proj_gap ray_num_workers "
     "streaming_multipack_buffer_size torch_empty_cache_steps total_num_tokens "
     "total_supervised_tokens world_size"},
    {ValueType::number,
     "dion_lr dion_momentum dion_rank_fraction eaft_alpha "
     "loraplus_lr_embedding qgalore_cos_threshold qgalore_scale sample_packing_eff_est"},
    {ValueType::list, "eval_causal_lm_metrics"},
    {ValueType::mapping,
     "capabilities comet_experiment_config env_capabilities flex_attn_compile_kwargs "
     "gradient_checkpointing_kwargs max_memory resources_per_worker torch_compile_options trl vllm"},
    {ValueType::any, "debug device_map torch_dtype"},
    // These choose kernels or a layout of ranks, configure axolotl's web demo, or belong to merging.
    {ValueType::flag,
     "attn_decontaminates_packing attn_needs_dtype_cast attn_supports_packing attn_uses_flash_lib "
     "flash_attn_d512 flash_optimum fp8_enable_fsdp_float8_all_gather fused_attn_kernel "
     "gptq_disable_exllama gradio_share merge_dequant merge_override_quantizer mlp_kernel "
     "rl_adapter_ref_model"},
    {ValueType::text,
     "bnb_4bit_compute_dtype fsdp_final_state_dict_type gradio_server_name gradio_title "
     "large_head_attention torchdistx_path"},
    {ValueType::integer, "dp_replicate_size gradio_max_new_tokens gradio_server_port"},
    {ValueType::number, "gradio_temperature"},
    {ValueType::any, "selective_checkpointing"},
    // The keys of axolotl's plugins, which do nothing without the plugin, or only choose kernels or a
    // tracker.
    {ValueType::flag,
     "apply_chat_template dsv4_bf16_all dsv4_fp8_lora_kernel dsv4_shared_mlp_lora_kernel "
     "expert_parallel_fallback_on_unsupported fewshot_as_multiturn kd_normalize_topk liger_rms_norm_gated "
     "lm_eval_post_train moe_bnb_fast nemo_gym_auto_clone nemo_gym_auto_start nemo_gym_multi_turn "
     "swanlab_log_completions use_dsv4_kernels use_glm_dsa_kernels use_scattermoe use_sonicmoe use_swanlab"},
    {ValueType::text,
     "diffusion_mask_token_str dsv4_fp4_grouped_mode dsv4_fp8_nonexpert_mode expert_backend "
     "expert_parallel_backend kd_online_server kd_online_server_base_url lm_eval_model moe_grouped_backend "
     "nemo_gym_dir nemo_gym_model_name spectrum_model_name swanlab_api_host swanlab_api_key "
     "swanlab_description swanlab_experiment_name swanlab_lark_secret swanlab_lark_webhook_url swanlab_mode "
     "swanlab_project swanlab_web_host swanlab_workspace"},
    {ValueType::integer,
     "diffusion_mask_token_id expert_parallel_num_nvl_bytes expert_parallel_num_rdma_bytes "
     "expert_parallel_token_capacity kd_online_timeout kd_online_topk lm_eval_batch_size "
     "moe_dequant_chunk_size nemo_gym_head_port nemo_gym_max_turns nemo_gym_run_timeout "
     "nemo_gym_server_timeout nemo_gym_verify_timeout swanlab_completion_log_interval "
     "swanlab_completion_max_buffer"},
    {ValueType::number,
     "grokfast_alpha grokfast_lamb kd_alpha kd_beta kd_ce_alpha kd_temperature kd_temperature_min "
     "nvfp4_merge_aware_start_step spectrum_top_fraction"},
    {ValueType::list, "lm_eval_tasks nemo_gym_config_paths"},
    {ValueType::any, "nemo_gym_datasets"},
});

constexpr auto unsupported_keys = std::to_array<UnsupportedKeys>({
    {no_replacement,
     "dense_mixer diffusion gemma4_fp8_nonexpert gemma4_nf4_nonexpert hatchery kd_trainer "
     "liger_use_token_scaling llmcompressor model_kwargs mora nemo_gym_enabled nonexpert_quantization=none "
     "nvfp4_merge_aware peft_adapter"},
    {"set it in bnb_config_kwargs instead", "bnb_4bit_quant_type=nf4 bnb_4bit_use_double_quant=true"},
    {"set it to false to use the model's tokenizer.json and chat template, whose tokens may differ",
     "tokenizer_use_mistral_common"},
    {"list the other modules in lora_target_modules instead", "lora_exclude_modules"},
    {"make the change in a copy of the model's config.json instead",
     "model_config overrides_of_model_config"},
    {"download that revision, and set base_model to its folder", "model_revision=main"},
    {"use hub_model_id instead to keep a copy of the checkpoints off this machine", "swanlab_log_model"},
    {"use zero_stage: 3 instead, which also shards the weights across the ranks",
     "expert_parallel_size=1 tensor_parallel_size=1"},
    {"use gradient_checkpointing: offload instead to fit long sequences",
     "context_parallel_size=1 sequence_parallel_degree=1"},
    {"use bf16: true instead", "fp8"},
    {"use bf16: false instead", "float32"},
    {"use its new name, neftune_noise_alpha", "noisy_embedding_alpha"},
    {"use adapter: qlora with the model's unquantized weights instead", "gptq model_quantization_config"},
    {"download that revision, and set base_model to its folder", "revision_of_model=main"},
    {"run 'zrun merge' after training instead", "merge_lora"},
    {"use micro_batch_size: auto instead", "auto_find_batch_size"},
    {"zrun publishes to the main branch, so use a separate hub_model_id instead", "hub_revision=main"},
    {"start the ranks with mpirun, srun or torchrun instead", "use_ray"},
    {no_replacement,
     "accelerator_config adam_beta3 adam_epsilon2 bench_dataset bench_split center_rewards_coefficient "
     "cls_model_config cpo_alpha curriculum_sampling dataloader_drop_last dataset_exact_deduplication "
     "dataset_shard_idx dataset_shard_num do_bench_eval do_causal_lm_eval dpo_beta "
     "dpo_generate_during_eval dpo_label_smoothing dpo_loss_type dpo_loss_weights dpo_norm_loss "
     "dpo_padding_free dpo_use_liger_kernel dpo_use_logits_to_keep dpo_use_weighting dynamic_checkpoint "
     "ebft embedding_lr embedding_lr_scale eval_sequence_len fix_untrained_tokens fp32_norm_classes "
     "fp32_norms freeze_mm_modules gemma4_hybrid_attn_impl gptq_groupsize gptq_model_v1 heads_k_stride "
     "image_resize_algorithm image_size is_multimodal jagged_restart_anneal_steps jagged_restart_steps "
     "jagged_restart_warmup_steps kto_desirable_weight kto_undesirable_weight lisa_n_layers "
     "lisa_step_interval llama4_linearized_experts lora_alpha_pattern lora_fan_in_fan_out "
     "lora_rank_pattern lora_target_parameters lr_div_factor lr_groups lr_quadratic_warmup "
     "max_packed_sequence_len max_prompt_len min_sample_len model_quantization_config_kwargs "
     "multipack_real_batches num_labels optim_target_modules orpo_alpha "
     "overrides_of_model_kwargs peft peft_autocast_adapter_dtype=true peft_ensure_weight_tying "
     "peft_init_lora_weights=true peft_layer_replication peft_layers_pattern peft_layers_to_transform "
     "peft_use_dora pose_max_context_len pose_num_chunks pose_split_on_token_ids precompute_ref_log_probs "
     "preprocess_iterable pretraining_sample_concatenation process_reward_model processor_kwargs "
     "processor_type push_dataset_to_hub qat quantization quantize_moe_experts relora relora_cpu_offload "
     "relora_prune_ratio reward_model ring_attn_func rl rl_beta role_boundaries rope_scaling rpo_alpha "
     "s2_attention sage_attention sample_packing_sequentially scaling_softmax scaling_softmax_bias "
     "scaling_softmax_factor simpo_gamma tokenizer_legacy trainer_cls use_eaft use_onebitllms use_pose"},
});

// These save memory while preprocessing, or serve only types and plug-ins that zrun refuses.
constexpr auto ignored_dataset_keys = std::to_array<IgnoredKeys>({
    {ValueType::flag, "strict trust_remote_code"},
    {ValueType::text, "input_format input_transform logprobs_field"},
    {ValueType::integer, "preprocess_shards"},
    {ValueType::number, "temperature"},
});

constexpr auto unsupported_dataset_keys = std::to_array<UnsupportedKeys>({
    {"indent it under 'type', with the rest of the format",
     "field_input field_instruction field_output field_system format no_input_format system_format "
     "system_prompt"},
    {"list only the later files in data_files, or without streaming use a slice such as split: train[1000:]",
     "skip"},
    {"use type: input_output instead to train parts of a turn", "message_field_training_detail"},
    {no_replacement,
     "chosen_format completion_format field_chosen field_label field_rejected length max_completion_length "
     "max_input_id min_input_id prompt_format rejected_format seed sequence_length step_separator "
     "train_on_last_step_only"},
});

AxolotlKeys list_keys(std::span<const IgnoredKeys> ignored, std::span<const UnsupportedKeys> unsupported) {
  AxolotlKeys keys;
  for (const auto& [type, names] : ignored) {
    for (const std::string_view name : split_names(names)) keys.push_back({name, type});
  }
  for (const auto& [advice, names] : unsupported) {
    for (const std::string_view entry : split_names(names)) {
      const std::vector<std::string_view> parts = split_names(entry, '=');
      keys.push_back({parts[0], ValueType::any, false, advice, parts.size() > 1 ? parts[1] : ""});
    }
  }
  return keys;
}

// A few values of ignored keys would change the job.
void reject_value_with_an_effect(const ConfigValue& value) {
  const std::string& key = value.key();
  if (!value.node().IsScalar()) return;
  const std::string& text = value.node().Scalar();
  if ((key == "model_type" || key == "type_of_model") && text.find("For") != std::string::npos &&
      !text.ends_with("ForCausalLM")) {
    value.reject("a causal language model, such as AutoModelForCausalLM");
  }
  if (key == "attn_implementation" && (value.is("s2") || value.is("sage") || value.is("fp8"))) {
    value.reject("exact attention, such as flash_attention_2 or sdpa");
  }
  if (key == "save_safetensors" && value.as_flag() == false) {
    value.reject("true, because zrun writes only safetensors");
  }
  // The user may be relying on these copies to survive the loss of the machine.
  if ((key == "wandb_log_model" || key == "hf_mlflow_log_artifacts") && !value.is_off()) {
    throw UnsupportedKey(key, "use hub_model_id instead to keep a copy of the checkpoints off this machine");
  }
}

}  // namespace

void AxolotlKey::require_harmless(const ConfigValue& value) const {
  if (is_ignored) {
    if (!value.is_off()) value.require_type(type);
    return reject_value_with_an_effect(value);
  }
  const auto matches = [&](std::string_view word) { return value.is(word); };
  const std::optional<bool> flag = value.as_flag();
  const bool is_harmless = std::ranges::any_of(split_names(harmless_values, '|'), matches);
  // If a feature is on by default, turning it off changes the job.
  const bool is_default = flag ? *flag == (harmless_values == "true") : value.is_off();
  if (!is_harmless && !is_default) throw UnsupportedKey(name, advice);
}

const AxolotlKeys& axolotl_keys() {
  static const AxolotlKeys keys = list_keys(ignored_keys, unsupported_keys);
  return keys;
}

const AxolotlKeys& axolotl_dataset_keys() {
  static const AxolotlKeys keys = list_keys(ignored_dataset_keys, unsupported_dataset_keys);
  return keys;
}

}  // namespace zrun
