// The keys of axolotl that zrun does not act on.

#include <ranges>

#include "core/text.h"
#include "runtime/config/key_table.h"

namespace zrun {
namespace {

std::vector<std::string_view> words_in(std::string_view text, char separator = ' ') {
  std::vector<std::string_view> words;
  for (const auto word : std::views::split(trim(text), separator)) {
    words.emplace_back(word.begin(), word.end());
  }
  return words;
}

// Most values of these idle keys change nothing. The others are refused.
void refuse_value_with_an_effect(const ConfigValue& value) {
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
  if (key == "save_safetensors" && value.is("false")) {
    value.reject("true, because zrun writes only safetensors");
  }
  // A user may count on these copies when the machine goes away.
  if ((key == "wandb_log_model" || key == "hf_mlflow_log_artifacts") && !value.is_off()) {
    throw InputError(
        "{} is not supported; remove it, and set hub_model_id to keep checkpoints off the machine", key);
  }
}

}  // namespace

constexpr ForeignKeys foreign_top_keys{
    // Kernels, and what is kept in memory.
    "attn_implementation batch_flattening chunked_cross_entropy chunked_cross_entropy_num_chunks "
    "cut_cross_entropy deepcompile eager_attention embeddings_skip_upcast "
    "experimental_skip_move_to_device experts_implementation flash_attention flash_attn_cross_entropy "
    "flash_attn_fuse_mlp flash_attn_fuse_qkv flash_attn_rms_norm flex_attention flex_attn_compile_kwargs "
    "gc_collect_steps gc_steps gpu_memory_limit gradient_checkpointing_kwargs layer_offloading "
    "liger_cross_entropy liger_fused_linear_cross_entropy liger_glu_activation liger_layer_norm "
    "liger_rms_norm liger_rope liger_swiglu lora_embedding_kernel lora_mlp_kernel lora_o_kernel "
    "lora_on_cpu lora_qkv_kernel low_cpu_mem_usage max_memory merge_method qlora_sharded_model_loading "
    "sdp_attention sdpa_varlen tiled_mlp tiled_mlp_num_shards tiled_mlp_use_original_mlp torch_compile "
    "torch_compile_backend torch_compile_mode torch_compile_options torch_empty_cache_steps use_kernels "
    "xformers_attention "
    // Loaders, padding and files.
    "dataloader_num_workers dataloader_pin_memory dataloader_prefetch_factor dataset_keep_in_memory "
    "dataset_num_proc dataset_processes eval_batch_size eval_sample_packing hf_use_auth_token model_type "
    "num_dataset_shards_to_save pad_to_multiple_of pad_to_sequence_len remove_unused_columns "
    "sample_packing_eff_est sample_packing_mp_start_method save_safetensors "
    "shuffle_before_merging_datasets skip_prepare_dataset strict tokenizer_save_jinja_files "
    "tokenizer_type tokenizer_use_fast trust_remote_code type_of_model "
    // Reports and trackers.
    "comet_api_key comet_experiment_config comet_experiment_key comet_mode comet_online "
    "comet_project_name comet_workspace debug eval_causal_lm_metrics eval_max_new_tokens eval_table_size "
    "generate_samples generation_do_sample generation_max_new_tokens generation_prompt_ratio "
    "generation_temperature generation_top_k generation_top_p hf_mlflow_log_artifacts include_tkps "
    "include_tokens_per_second mlflow_experiment_name "
    "mlflow_run_name mlflow_tracking_uri num_generation_samples otel_metrics_host otel_metrics_port "
    "profiler_steps profiler_steps_start trackio_project_name trackio_run_name "
    "trackio_space_id use_comet use_mlflow use_otel_metrics use_trackio use_wandb wandb_entity "
    "wandb_log_model wandb_mode wandb_name wandb_project wandb_run_id wandb_watch "
    // What axolotl works out and writes into its resolved config.
    "axolotl_config_path capabilities ddp ddp_broadcast_buffers ddp_bucket_cap_mb "
    "ddp_find_unused_parameters device_map env_capabilities is_falcon_derived_model "
    "is_llama_derived_model is_mistral_derived_model is_preprocess is_qwen_derived_model local_rank "
    "model_config_type model_config_type_text processor_config torch_dtype total_num_tokens "
    "total_supervised_tokens world_size "
    // Settings of features that another key turns on.
    "dion_lr dion_momentum dion_rank_fraction dion_rank_multiple_of eaft_alpha eaft_k fsdp_version "
    "lisa_layers_attribute loraplus_lr_embedding mean_resizing_embeddings pretrain_multipack_attn "
    "pretrain_multipack_buffer_size qgalore_cos_threshold qgalore_gamma_proj qgalore_proj_bits "
    "qgalore_proj_group_size qgalore_proj_quant qgalore_proj_type qgalore_queue_size qgalore_rank "
    "qgalore_scale qgalore_update_proj_gap ray_num_workers ray_run_name relora_prune_method "
    "resources_per_worker streaming_multipack_buffer_size trl vllm ",

    // The model and its precision.
    "added_tokens_overrides fix_untrained_tokens float16 float32 fp16 fp32_norms fp8 gptq is_multimodal "
    "load_in_4bit load_in_8bit model_quantization_config overrides_of_model_config "
    "overrides_of_model_kwargs processor_type qat quantization quantize_moe_experts "
    "resize_token_embeddings_to_32x revision_of_model=main reward_model process_reward_model rope_scaling "
    "s2_attention sage_attention scaling_softmax shrink_embeddings tokenizer_legacy "
    "tokenizer_use_mistral_common tokens unfrozen_parameters use_onebitllms "
    // Adapters.
    "lisa_n_layers lisa_step_interval lora_alpha_pattern lora_fan_in_fan_out lora_modules_to_save "
    "lora_rank_pattern lora_target_parameters merge_lora peft peft_ensure_weight_tying "
    "peft_layer_replication peft_layers_pattern peft_layers_to_transform peft_trainable_token_indices "
    "peft_use_dora relora "
    // Data.
    "curriculum_sampling dataloader_drop_last dataset_exact_deduplication dataset_shard_idx "
    "dataset_shard_num default_system_message eval_sequence_len group_by_length min_sample_len "
    "multipack_real_batches pretraining_dataset push_dataset_to_hub sample_packing_sequentially streaming "
    "test_datasets use_pose "
    // The loss, the optimizer and the job.
    "auto_find_batch_size context_parallel_size=1 cosine_constant_lr_ratio cosine_min_lr_ratio "
    "do_bench_eval do_causal_lm_eval dp_replicate_size=1 dp_shard_size=1 dynamic_checkpoint "
    "early_stopping_patience embedding_lr embedding_lr_scale eval_strategy=steps|epoch fsdp fsdp_config "
    "hub_revision=main jagged_restart_steps load_best_model_at_end lr_groups lr_quadratic_warmup "
    "lr_scheduler_kwargs neftune_noise_alpha optim_args rl sequence_parallel_degree=1 "
    "tensor_parallel_size=1 trainer_cls use_eaft use_ray "
    // Rarer ones.
    "accelerator_config adam_beta3 adam_epsilon2 bench_dataset bench_split bfloat16 bnb_config_kwargs "
    "center_rewards_coefficient cls_model_config cpo_alpha dpo_beta dpo_generate_during_eval "
    "dpo_label_smoothing dpo_loss_type dpo_loss_weights dpo_norm_loss dpo_padding_free "
    "dpo_use_liger_kernel dpo_use_logits_to_keep dpo_use_weighting ebft evaluation_strategy=steps|epoch "
    "flash_attn_d512 flash_optimum fp32_norm_classes fp8_enable_fsdp_float8_all_gather freeze_mm_modules "
    "fsdp_final_state_dict_type fused_attn_kernel gemma4_hybrid_attn_impl gptq_groupsize gptq_model_v1 "
    "gradio_max_new_tokens gradio_server_name gradio_server_port gradio_share gradio_temperature "
    "gradio_title greater_is_better heads_k_stride image_resize_algorithm image_size "
    "jagged_restart_anneal_steps jagged_restart_warmup_steps kto_desirable_weight kto_undesirable_weight "
    "large_head_attention llama4_linearized_experts lr_div_factor max_packed_sequence_len max_prompt_len "
    "metric_for_best_model model_quantization_config_kwargs noisy_embedding_alpha num_labels "
    "optim_target_modules orpo_alpha peft_autocast_adapter_dtype=true peft_init_lora_weights=true "
    "pose_max_context_len pose_num_chunks pose_split_on_token_ids precompute_ref_log_probs "
    "preprocess_iterable pretraining_sample_concatenation processor_kwargs relora_cpu_offload "
    "relora_prune_ratio ring_attn_func rl_beta role_boundaries rpo_alpha scaling_softmax_bias "
    "scaling_softmax_factor selective_checkpointing simpo_gamma torchdistx_path "};

constexpr ForeignKeys foreign_dataset_keys{
    "trust_remote_code",
    "conversation field_human field_model field_thinking=reasoning_content input_format input_transform "
    "message_field_training_detail preprocess_shards shards=1 shards_idx split_thinking "
    "template_thinking_key=reasoning_content"};

std::vector<std::string_view> foreign_key_names(const ForeignKeys& foreign) {
  std::vector<std::string_view> names = words_in(foreign.idle);
  for (const std::string_view entry : words_in(foreign.unsupported)) {
    names.push_back(entry.substr(0, entry.find('=')));
  }
  return names;
}

void accept_foreign_key(const ConfigValue& value, const ForeignKeys& foreign,
                        std::vector<std::string_view> own) {
  for (const std::string_view name : words_in(foreign.idle)) {
    if (name == value.key()) return refuse_value_with_an_effect(value);
    own.push_back(name);
  }
  for (const std::string_view entry : words_in(foreign.unsupported)) {
    const std::string_view name = own.emplace_back(entry.substr(0, entry.find('=')));
    if (name != value.key()) continue;
    const std::vector<std::string_view> harmless =
        words_in(entry.substr(std::min(name.size() + 1, entry.size())), '|');
    // Where a feature is on by default, turning it off changes the result.
    const bool turns_off = value.is("false") && std::ranges::count(harmless, "true") > 0;
    if ((value.is_off() && !turns_off) ||
        std::ranges::any_of(harmless, [&](std::string_view word) { return value.is(word); })) {
      return;
    }
    throw UnsupportedKey(name);
  }
  const std::optional<std::string_view> suggestion = nearest(value.key(), own);
  throw InputError(
      "unknown key {}; {}", in_quotes(value.key()),
      suggestion ? fmt::format("did you mean '{}'?", *suggestion) : "docs/configuration.md lists the keys");
}

}  // namespace zrun
