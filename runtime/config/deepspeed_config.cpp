// Translates DeepSpeed's configuration into zrun's keys.

#include <fmt/ranges.h>

#include "core/text.h"
#include "runtime/config/config_checks.h"
#include "runtime/config/deepspeed_json.h"

namespace zrun {
namespace {

constexpr int64_t max_steps = 1'000'000'000'000;

// Each setting goes through the reader of the zrun key that has the same meaning. "auto" leaves that key as
// it is.
class Translator {
 public:
  Translator(const GivenKeys& given, Config& config, Findings& findings)
      : given_(given), config_(config), findings_(findings) {}

  std::set<std::string> translate(const Json& root, LeftoverKeys& leftovers) {
    Section top(root, "", findings_);
    read_batch_sizes(top);
    supply("max_grad_norm", top.explicit_value("gradient_clipping"));
    read_types(top);
    read_zero(top);
    read_optimizer(top.section("optimizer"));
    read_scheduler(top.section("scheduler"));
    read_other_keys(top);
    top.set_aside_unread_keys(leftovers);
    if (!config_.sharding.optimizer_state && !config_.sharding.names_8bit_optimizer) {
      config_.sharding.optimizer_state = DType::f32;
    }
    note_ignored_keys();
    return supplied_;
  }

 private:
  void note(std::string_view text) { config_.notices.push_back(fmt::format("{}: {}", findings_.file, text)); }

  const GivenKey* given(std::string_view key) const {
    const auto match = given_.find(key);
    return match == given_.end() || match->second.value.is("auto") ? nullptr : &match->second;
  }

  static void refuse_contradiction(const ConfigValue& value, const GivenKey& other, std::string_view advice) {
    throw InputError("{} is {}, but {} sets {} to {}; {}", value.key(), in_quotes(value.text()), other.place,
                     other.value.key(), in_quotes(other.value.text()), advice);
  }

  void supply(const std::string& key, const std::optional<ConfigValue>& value) {
    if (!value) return;
    supplied_.insert(key);
    findings_.collect_errors([&] {
      const GivenKey* other = given(key);
      Config unused;
      find_config_key(key)->read(other != nullptr ? unused : config_, *value);
      if (other == nullptr || (key == "zero_stage" && other->is_override)) return;
      if (key == "bf16" ? value->flag() != other->value.flag()
                        : value->non_negative() != other->value.non_negative()) {
        refuse_contradiction(*value, *other, "make them agree, or write \"auto\" here");
      }
    });
  }

  // For keys whose default in DeepSpeed differs from zrun's.
  void supply_default(const std::string& key, const Json& value) {
    if (given(key) == nullptr) supply(key, as_config_value(key, value));
  }

  void read_batch_sizes(Section& top) {
    const size_t earlier_errors = findings_.errors.size();
    supply("micro_batch_size", top.explicit_value("train_micro_batch_size_per_gpu"));
    supply("gradient_accumulation_steps", top.explicit_value("gradient_accumulation_steps"));
    const std::optional<ConfigValue> total = top.explicit_value("train_batch_size");
    supply("global_batch_size", total);
    if (!total || !config_.batch.global_batch_size || findings_.errors.size() > earlier_errors) return;
    const int64_t accumulation = config_.batch.gradient_accumulation_steps.value_or(1);
    if (*config_.batch.global_batch_size % (config_.batch.micro_batch_size * accumulation) == 0) return;
    findings_.add_error(
        fmt::format("train_batch_size is {}, which is not a multiple of micro_batch_size {} times "
                    "gradient_accumulation_steps {}; make them agree, or write \"auto\" here",
                    *config_.batch.global_batch_size, config_.batch.micro_batch_size, accumulation));
  }

  // Returns whether fp16 is enabled. The section's other keys tune loss scaling, which bf16 does not need.
  bool read_fp16(Section fp16) {
    bool is_enabled = false;
    fp16.read("enabled", [&](const ConfigValue& value) { is_enabled = value.is_on(); });
    const GivenKey* const own = given("fp16");
    if (is_enabled && (own == nullptr || !own->value.is_on())) {
      replace_fp16_with_bf16(config_, findings_.file + ": fp16.enabled");
    }
    return is_enabled;
  }

  void read_types(Section& top) {
    Section bf16 = top.section(top.take("bf16").is_null() ? "bfloat16" : "bf16");
    if (!top.take("bf16").is_null()) {
      top.require_off("bfloat16", "it is another spelling of bf16, so keep only one of them");
    }
    const std::optional<ConfigValue> uses_bf16 = bf16.explicit_value("enabled");
    if (!read_fp16(top.section("fp16"))) supply("bf16", uses_bf16);
    bf16.ignore(ValueType::flag, "auto_cast check_grad_overflow check_overflow immediate_grad_update");
    // People copy these from fp16 sections, but bf16 needs no loss scale.
    bf16.ignore(ValueType::number,
                "hysteresis initial_scale_power loss_scale loss_scale_window min_loss_scale");
    bf16.require_off("bf16_master_weights_and_grads bf16_optimizer_states",
                     "use optimizer_state: bf16 in the YAML config instead");
    bf16.reject_unread_keys();
    // The other keys of these sections matter only while the section is enabled.
    for (const std::string_view name : {"amp", "torch_autocast"}) {
      top.section(name).require_off("enabled", "use bf16.enabled instead for mixed precision");
    }
    Section types = top.section("data_types");
    types.ignore(ValueType::text, "buffer_dtype grad_accum_dtype");
    types.require_off("param_dtype", "use bf16.enabled instead to choose the type of the weights");
    types.reject_unread_keys();
  }

  void read_zero(Section& top) {
    if (const Json& legacy_form = top.take("zero_optimization"); legacy_form.is_boolean()) {
      supply("zero_stage", as_config_value("zero_optimization", legacy_form.get<bool>() ? 1 : 0));
      return;
    }
    Section zero = top.section("zero_optimization");
    if (zero.take("stage").is_null()) supply_default("zero_stage", 0);
    supply("zero_stage", zero.explicit_value("stage"));
    read_offloading(zero);
    // The copy is always sharded over a whole host, whatever size of group is asked for.
    for (const std::string_view key : {"zero_hpz_partition_size", "mics_shard_size"}) {
      zero.read(key, [&](const ConfigValue& size) {
        if (size.is_off()) return;
        size.require_type(ValueType::number);
        if (zero.take(key) > 1) supply_default("hybrid_sharding", true);
      });
    }
    zero.ignore(
        ValueType::number,
        "allgather_bucket_size max_live_parameters max_reuse_distance "
        "model_persistence_threshold module_granularity_threshold param_persistence_threshold "
        "prefetch_bucket_size reduce_bucket_size stage3_max_live_parameters stage3_max_reuse_distance "
        "stage3_model_persistence_threshold stage3_module_granularity_threshold "
        "stage3_param_persistence_threshold stage3_prefetch_bucket_size sub_group_size");
    zero.ignore(ValueType::flag,
                "allgather_partitions allgather_sequential contiguous_gradients cpu_offload_use_pin_memory "
                "elastic_checkpoint enable_sanity_checks gather_16bit_weights_on_model_save "
                "ignore_unused_parameters legacy_stage1 load_from_fp32_weights log_trace_cache_warnings "
                "memory_efficient_linear mics_hierarchical_params_gather overlap_comm override_module_apply "
                "pipeline_loading_checkpoint reduce_scatter round_robin_gradients "
                "save_muon_momentum_buffer_in_memory stage3_allgather_sequential "
                "stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save "
                "stage3_use_all_reduce_for_fetch_params use_all_reduce_for_fetch_params "
                "use_multi_rank_bucket_allreduce");
    zero.ignore(ValueType::mapping, "leaf_module");
    zero.require_off(
        "zenflow zero_quantized_gradients zero_quantized_nontrainable_weights "
        "zero_quantized_weights zeropp_loco_param",
        "turn it off to train without that approximation");
    zero.reject_unread_keys();
  }

  // Offloading cannot change the result, so the YAML config may override it.
  void read_offloading(Section& zero) {
    const auto asks = [&](std::string_view section, std::initializer_list<std::string_view> legacy_forms) {
      bool asked = !is_off(zero.section(section).take("device"));
      for (const std::string_view key : legacy_forms) asked = !is_off(zero.take(key)) || asked;
      return asked;
    };
    if (asks("offload_optimizer", {"cpu_offload"})) supply_default("offload_optimizer", true);
    if (asks("offload_param", {"cpu_offload_param", "cpu_offload_params"})) {
      offload_parameters(config_, given_, findings_.file + ": offload_param");
    }
  }

  void read_optimizer(Section optimizer) {
    if (optimizer.empty()) return;
    const std::optional<ConfigValue> type = optimizer.explicit_value("type");
    if (type && !type->is("adamw") && !type->is("adam")) {
      findings_.add_error(
          fmt::format("optimizer.type {} is not supported; use AdamW", describe(optimizer.take("type"))));
      return;
    }
    Section params = optimizer.section("params");
    optimizer.ignore(ValueType::flag, "legacy_fusion");
    optimizer.reject_unread_keys();

    supply("learning_rate", params.explicit_value("lr"));
    read_betas(params);
    supply("adam_epsilon", params.explicit_value("eps"));
    supply("weight_decay", params.explicit_value("weight_decay"));
    const std::optional<ConfigValue> mode = params.explicit_value("adam_w_mode");
    const bool decays_gradient = type && type->is("adam") && mode && mode->is_off();
    const bool is_torch_adamw = !is_off(params.take("torch_adam")) && !decays_gradient;
    if (is_torch_adamw && params.take("weight_decay").is_null()) supply_default("weight_decay", 0.01);
    if (config_.optimizer.adamw.weight_decay > 0 && decays_gradient) {
      findings_.add_error(
          "optimizer.params.adam_w_mode false is not supported with weight decay; zrun implements only "
          "AdamW's decoupled weight decay, which adam_w_mode true selects");
    } else if (config_.optimizer.adamw.weight_decay > 0) {
      note(
          "zrun applies no weight decay to norm weights and biases; DeepSpeed does, unless the training "
          "script excludes them");
    }
    params.ignore(ValueType::flag, "foreach fused set_grad_none");
    params.require_off("amsgrad maximize");
    params.require_off("max_grad_norm", "use gradient_clipping instead");
    params.require_default("bias_correction", true);
    params.require_default("fp32_optimizer_states", true);
    params.reject_unread_keys();
  }

  void read_betas(Section& params) {
    const Json& betas = params.take("betas");
    if (betas.is_null() || is_auto(betas)) return;
    const std::string name = params.name_of("betas");
    if (!betas.is_array() || betas.size() != 2) {
      findings_.add_error(fmt::format("{} must be a list of two numbers, not {}", name, describe(betas)));
      return;
    }
    for (const size_t i : {0, 1}) {
      if (is_auto(betas[i])) continue;
      supply(fmt::format("adam_beta{}", i + 1), as_config_value(fmt::format("{}[{}]", name, i), betas[i]));
    }
  }

  // Returns false if zrun does not support the scheduler.
  bool read_scheduler_type(Section& scheduler) {
    const ConfigValue type = as_config_value("scheduler.type", scheduler.take("type"));
    for (const ScheduleKind kind :
         {ScheduleKind::constant_with_warmup, ScheduleKind::linear, ScheduleKind::cosine}) {
      if (!type.is(to_lower_ascii(deepspeed_schedule_name(kind)))) continue;
      if (const GivenKey* other = given("lr_scheduler");
          other != nullptr && config_.optimizer.lr_scheduler != kind) {
        findings_.collect_errors(
            [&] { refuse_contradiction(type, *other, "keep only the schedule that you want"); });
      }
      config_.optimizer.lr_scheduler = kind;
      return true;
    }
    findings_.add_error(
        fmt::format("scheduler.type {} is not supported; use WarmupLR, WarmupDecayLR or WarmupCosineLR",
                    describe(scheduler.take("type"))));
    return false;
  }

  void read_scheduler(Section scheduler) {
    if (scheduler.empty() || !read_scheduler_type(scheduler)) return;
    Section params = scheduler.section("params");
    scheduler.reject_unread_keys();
    DeepSpeedSchedule& schedule = config_.optimizer.deepspeed_schedule.emplace();
    const auto read_number = [&](std::string_view key, double& number) {
      params.read(key, [&](const ConfigValue& value) { number = value.non_negative(); });
    };
    if (config_.optimizer.lr_scheduler == ScheduleKind::cosine) {
      read_number("warmup_min_ratio", schedule.warmup_min_ratio);
      read_number("cos_min_ratio", schedule.cos_min_ratio);
    } else {
      read_number("warmup_min_lr", schedule.warmup_min_lr);
      const bool has_default = config_.optimizer.lr_scheduler == ScheduleKind::linear;
      supply("learning_rate", has_default ? value_or_default(params, "warmup_max_lr", 0.001)
                                          : params.explicit_value("warmup_max_lr"));
    }
    params.read("warmup_type", [&](const ConfigValue& type) {
      schedule.warms_up_linearly = type.choice<bool>({{"log", false}, {"linear", true}});
    });
    findings_.collect_errors([&] { read_warmup_steps(params); });
    if (config_.optimizer.lr_scheduler != ScheduleKind::constant_with_warmup) {
      findings_.collect_errors([&] { schedule.total_num_steps = read_total_steps(params); });
    }
    params.require_default("last_batch_iteration", -1);
    params.reject_unread_keys();
  }

  // DeepSpeed uses a scheduler's own defaults, not the Trainer's values, so they count as explicit.
  static std::optional<ConfigValue> value_or_default(Section& params, std::string_view key,
                                                     const Json& fallback) {
    if (!params.take(key).is_null()) return params.explicit_value(key);
    return as_config_value("the default of " + params.name_of(key), fallback);
  }

  void read_warmup_steps(Section& params) {
    const std::optional<ConfigValue> steps = value_or_default(params, "warmup_num_steps", 1000);
    if (const GivenKey* ratio = given("warmup_ratio");
        steps && ratio != nullptr && config_.optimizer.warmup_ratio > 0) {
      refuse_contradiction(*steps, *ratio,
                           "write \"auto\" here to use the ratio, or set the ratio to 0 to use these steps");
    }
    supply("warmup_steps", steps);
  }

  // A run may stop before its schedule ends, but not after: it would learn nothing there.
  std::optional<int64_t> read_total_steps(Section& params) {
    if (params.take("total_num_steps").is_null()) {
      throw InputError("scheduler.params.total_num_steps is missing; set it to a number or to \"auto\"");
    }
    const std::optional<ConfigValue> value = params.explicit_value("total_num_steps");
    if (!value) return std::nullopt;
    const int64_t total = value->integer(1, max_steps);
    if (!config_.batch.max_steps && given("num_epochs") == nullptr) config_.batch.max_steps = total;
    if (const GivenKey* other = given("max_steps"); other != nullptr && config_.batch.max_steps > total) {
      refuse_contradiction(*value, *other, "make them agree, or write \"auto\" here");
    }
    if (config_.batch.max_steps && config_.batch.max_steps < total) {
      note(fmt::format("max_steps ends the run at step {} of a schedule of {}", *config_.batch.max_steps,
                       total));
    }
    return total;
  }

  static void read_other_keys(Section& top) {
    top.ignore(ValueType::mapping,
               "activation_checkpointing aio checkpoint comet comms_config comms_logger compile csv_monitor "
               "datastates flops_profiler monitor_config nebula tensorboard timers wandb");
    top.ignore(ValueType::flag,
               "disable_allgather dump_state graph_harvesting memory_breakdown prescale_gradients "
               "sparse_gradients use_data_before_expert_parallelism wall_clock_breakdown "
               "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer");
    top.ignore(ValueType::number, "gradient_predivide_factor steps_per_print vocabulary_size");
    top.ignore(ValueType::text, "communication_data_type log_level seq_parallel_communication_data_type");
    top.require_off("pipeline tensor_parallel",
                    "use ZeRO stage 3 instead to spread the model across the ranks");
    top.require_off(
        "autotuning compression_training curriculum_learning data_efficiency dataloader_drop_last "
        "eigenvalue elasticity expert_parallel hybrid_engine progressive_layer_drop sparse_attention "
        "weight_quantization");
    top.require_default("gradient_allreduce_op", "mean");
    top.require_default("managed_gradient_accumulation", true);
    top.require_default("sequence_parallel_size", 1);
  }

  void note_ignored_keys() {
    constexpr size_t max_listed = 3;
    const std::span<const std::string> ignored = findings_.ignored_keys;
    if (ignored.empty()) return;
    note(fmt::format(
        "these keys have no effect in zrun: {}{}",
        fmt::join(ignored.first(std::min(ignored.size(), max_listed)), ", "),
        ignored.size() > max_listed ? fmt::format(" and {} more", ignored.size() - max_listed) : ""));
  }

  const GivenKeys& given_;
  Config& config_;
  Findings& findings_;
  std::set<std::string> supplied_;
};

}  // namespace

std::set<std::string> apply_deepspeed_config(const Path& path, const GivenKeys& given, Config& config,
                                             LeftoverKeys& leftovers, std::vector<std::string>& errors) {
  Findings findings{.file = path.string()};
  const Json root = read_relaxed_json(path, findings);
  std::set<std::string> supplied = Translator(given, config, findings).translate(root, leftovers);
  std::ranges::move(findings.errors, std::back_inserter(errors));
  return supplied;
}

}  // namespace zrun
