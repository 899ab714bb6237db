#include "runtime/config/deepspeed_config.h"

#include <fmt/ranges.h>

#include "core/text.h"
#include "runtime/config/config_keys.h"
#include "runtime/config/deepspeed_section.h"
#include "runtime/config/relaxed_json.h"

namespace zrun {
namespace {

constexpr int64_t max_steps = 1'000'000'000'000;

// Each setting is translated into the key of train.cfg that means the same, and goes through that key's
// checks. "auto" translates into nothing, which leaves train.cfg's value.
class Translator {
 public:
  Translator(const GivenKeys& given, Config& config, Findings& findings)
      : given_(given), config_(config), findings_(findings) {}

  std::set<std::string> translate(const Json& root) {
    Section top(root, "", findings_);
    read_batch_sizes(top);
    supply("max_grad_norm", top.explicit_value("gradient_clipping"));
    read_types(top);
    read_zero(top);
    read_optimizer(top.section("optimizer"));
    read_scheduler(top.section("scheduler"));
    read_other_keys(top);
    if (!config_.sharding.optimizer_state && !config_.sharding.names_8bit_optimizer)
      config_.sharding.optimizer_state = DType::f32;
    note_idle_keys();
    return supplied_;
  }

 private:
  template <class Action>
  void noting_faults(const Action& action) {
    try {
      action();
    } catch (const InputError& error) {
      findings_.add_fault(error.what());
    }
  }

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
    noting_faults([&] {
      const GivenKey* other = given(key);
      Config unused;
      apply_key_as(other != nullptr ? unused : config_, key, *value);
      if (other == nullptr || (key == "zero_stage" && other->is_flag)) return;
      if (key == "bf16" ? value->flag() != other->value.flag()
                        : value->non_negative() != other->value.non_negative()) {
        refuse_contradiction(*value, *other, "make them agree, or write \"auto\" here");
      }
    });
  }

  // For a key that DeepSpeed gives another default than train.cfg has.
  void supply_default(const std::string& key, const Json& value) {
    if (given(key) == nullptr) supply(key, as_config_value(key, value));
  }

  void read_batch_sizes(Section& top) {
    const size_t earlier_faults = findings_.faults.size();
    supply("micro_batch_size", top.explicit_value("train_micro_batch_size_per_gpu"));
    supply("gradient_accumulation_steps", top.explicit_value("gradient_accumulation_steps"));
    const std::optional<ConfigValue> total = top.explicit_value("train_batch_size");
    supply("global_batch_size", total);
    if (!total || !config_.batch.global_batch_size || findings_.faults.size() > earlier_faults) return;
    const int64_t accumulation = config_.batch.gradient_accumulation_steps.value_or(1);
    if (*config_.batch.global_batch_size % (config_.batch.micro_batch_size * accumulation) == 0) return;
    findings_.add_fault(
        fmt::format("train_batch_size is {}, which no number of ranks makes of micro_batch_size {} and "
                    "gradient_accumulation_steps {}; make them agree, or write \"auto\" here",
                    *config_.batch.global_batch_size, config_.batch.micro_batch_size, accumulation));
  }

  void read_types(Section& top) {
    Section bf16 = top.section(top.take("bf16").is_null() ? "bfloat16" : "bf16");
    if (!top.take("bf16").is_null()) {
      top.require_off({"bfloat16"}, "it is another spelling of bf16, so keep one");
    }
    supply("bf16", bf16.explicit_value("enabled"));
    bf16.ignore({"check_grad_overflow", "check_overflow", "immediate_grad_update"});
    // Copied from fp16 sections; bf16 has no loss scale.
    bf16.ignore({"auto_cast", "hysteresis", "initial_scale_power", "loss_scale", "loss_scale_window",
                 "min_loss_scale"});
    bf16.require_off({"bf16_master_weights_and_grads", "bf16_optimizer_states"},
                     "remove it, and see optimizer_state in docs/configuration.md");
    bf16.refuse_the_rest();
    // Their other keys count only while they are enabled.
    for (const std::string_view name : {"fp16", "amp", "torch_autocast"}) {
      top.section(name).require_off({"enabled"}, "set it to false, and train in bf16 or fp32");
    }
    Section types = top.section("data_types");
    types.ignore({"buffer_dtype", "grad_accum_dtype"});
    types.require_off({"param_dtype"});
    types.refuse_the_rest();
  }

  void read_zero(Section& top) {
    if (const Json& early_form = top.take("zero_optimization"); early_form.is_boolean()) {
      supply("zero_stage", as_config_value("zero_optimization", early_form.get<bool>() ? 1 : 0));
      return;
    }
    Section zero = top.section("zero_optimization");
    if (zero.take("stage").is_null()) supply_default("zero_stage", 0);
    supply("zero_stage", zero.explicit_value("stage"));
    read_offloading(zero);
    zero.ignore({"allgather_bucket_size",
                 "allgather_partitions",
                 "allgather_sequential",
                 "contiguous_gradients",
                 "cpu_offload_use_pin_memory",
                 "elastic_checkpoint",
                 "enable_sanity_checks",
                 "gather_16bit_weights_on_model_save",
                 "ignore_unused_parameters",
                 "leaf_module",
                 "legacy_stage1",
                 "load_from_fp32_weights",
                 "log_trace_cache_warnings",
                 "max_live_parameters",
                 "max_reuse_distance",
                 "memory_efficient_linear",
                 "mics_hierarchical_params_gather",
                 "mics_shard_size",
                 "model_persistence_threshold",
                 "module_granularity_threshold",
                 "overlap_comm",
                 "override_module_apply",
                 "param_persistence_threshold",
                 "pipeline_loading_checkpoint",
                 "prefetch_bucket_size",
                 "reduce_bucket_size",
                 "reduce_scatter",
                 "round_robin_gradients",
                 "save_muon_momentum_buffer_in_memory",
                 "stage3_allgather_sequential",
                 "stage3_gather_16bit_weights_on_model_save",
                 "stage3_gather_fp16_weights_on_model_save",
                 "stage3_max_live_parameters",
                 "stage3_max_reuse_distance",
                 "stage3_model_persistence_threshold",
                 "stage3_module_granularity_threshold",
                 "stage3_param_persistence_threshold",
                 "stage3_prefetch_bucket_size",
                 "stage3_use_all_reduce_for_fetch_params",
                 "sub_group_size",
                 "use_all_reduce_for_fetch_params",
                 "use_multi_rank_bucket_allreduce",
                 "zero_hpz_partition_size"});
    zero.require_off({"zenflow", "zero_quantized_gradients", "zero_quantized_nontrainable_weights",
                      "zero_quantized_weights", "zeropp_loco_param"});
    zero.refuse_the_rest();
  }

  // Offloading cannot change the result, so train.cfg may overrule it.
  void read_offloading(Section& zero) {
    const auto asks = [&](std::string_view section, std::initializer_list<std::string_view> early_forms) {
      bool asked = !is_off(zero.section(section).take("device"));
      for (const std::string_view key : early_forms) asked = !is_off(zero.take(key)) || asked;
      return asked;
    };
    if (asks("offload_optimizer", {"cpu_offload"})) supply_default("offload_optimizer", true);
    if (asks("offload_param", {"cpu_offload_param", "cpu_offload_params"})) {
      note(
          "zrun does not offload weights (offload_param); the result is the same, but device memory will be "
          "higher");
    }
  }

  void read_optimizer(Section optimizer) {
    if (optimizer.empty()) return;
    const std::optional<ConfigValue> type = optimizer.explicit_value("type");
    if (type && !type->is("adamw") && !type->is("adam")) {
      findings_.add_fault(
          fmt::format("optimizer.type {} is not supported; use AdamW", describe(optimizer.take("type"))));
      return;
    }
    Section params = optimizer.section("params");
    optimizer.ignore({"legacy_fusion"});
    optimizer.refuse_the_rest();

    supply("learning_rate", params.explicit_value("lr"));
    read_betas(params);
    supply("adam_epsilon", params.explicit_value("eps"));
    supply("weight_decay", params.explicit_value("weight_decay"));
    const std::optional<ConfigValue> mode = params.explicit_value("adam_w_mode");
    const bool decays_gradient = type && type->is("adam") && mode && mode->is_off();
    const bool is_torch_adamw = !is_off(params.take("torch_adam")) && !decays_gradient;
    if (is_torch_adamw && params.take("weight_decay").is_null()) supply_default("weight_decay", 0.01);
    if (config_.optimizer.adamw.weight_decay > 0 && decays_gradient) {
      findings_.add_fault(
          "optimizer.params.adam_w_mode false is not supported with a weight decay; remove it");
    } else if (config_.optimizer.adamw.weight_decay > 0) {
      note(
          "zrun spares norm weights and biases the weight decay; DeepSpeed does so only if a script groups "
          "them");
    }
    params.ignore({"foreach", "fused", "set_grad_none"});
    params.require_off({"amsgrad", "maximize"});
    params.require_off({"max_grad_norm"}, "use gradient_clipping");
    params.require_default("bias_correction", true);
    params.require_default("fp32_optimizer_states", true);
    params.refuse_the_rest();
  }

  void read_betas(Section& params) {
    const Json& betas = params.take("betas");
    if (betas.is_null() || is_auto(betas)) return;
    const std::string name = params.name_of("betas");
    if (!betas.is_array() || betas.size() != 2) {
      findings_.add_fault(fmt::format("{} must be a list of two numbers, not {}", name, describe(betas)));
      return;
    }
    for (const size_t i : {0, 1}) {
      if (is_auto(betas[i])) continue;
      supply(fmt::format("adam_beta{}", i + 1), as_config_value(fmt::format("{}[{}]", name, i), betas[i]));
    }
  }

  // False if it is not one that zrun has.
  bool read_scheduler_type(Section& scheduler) {
    const ConfigValue type = as_config_value("scheduler.type", scheduler.take("type"));
    for (const ScheduleKind kind :
         {ScheduleKind::constant_with_warmup, ScheduleKind::linear, ScheduleKind::cosine}) {
      if (!type.is(to_lower_ascii(deepspeed_schedule_name(kind)))) continue;
      if (const GivenKey* other = given("lr_scheduler");
          other != nullptr && config_.optimizer.lr_scheduler != kind) {
        noting_faults([&] { refuse_contradiction(type, *other, "remove one"); });
      }
      config_.optimizer.lr_scheduler = kind;
      return true;
    }
    findings_.add_fault(
        fmt::format("scheduler.type {} is not supported; use WarmupLR, WarmupDecayLR or WarmupCosineLR",
                    describe(scheduler.take("type"))));
    return false;
  }

  void read_scheduler(Section scheduler) {
    if (scheduler.empty() || !read_scheduler_type(scheduler)) return;
    Section params = scheduler.section("params");
    scheduler.refuse_the_rest();
    DeepSpeedSchedule& schedule = config_.optimizer.deepspeed_schedule.emplace();
    const auto read_number = [&](std::string_view key, double& number) {
      noting_faults([&] {
        if (const std::optional<ConfigValue> value = params.explicit_value(key)) {
          number = value->non_negative();
        }
      });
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
    noting_faults([&] {
      const std::optional<ConfigValue> type = params.explicit_value("warmup_type");
      if (type) schedule.warms_up_linearly = type->choice<bool>({{"log", false}, {"linear", true}});
    });
    noting_faults([&] { read_warmup_steps(params); });
    if (config_.optimizer.lr_scheduler != ScheduleKind::constant_with_warmup) {
      noting_faults([&] { schedule.total_num_steps = read_total_steps(params); });
    }
    params.require_default("last_batch_iteration", -1);
    params.refuse_the_rest();
  }

  // A scheduler's defaults bind DeepSpeed as if they were written out.
  static std::optional<ConfigValue> value_or_default(Section& params, std::string_view key,
                                                     const Json& fallback) {
    if (!params.take(key).is_null()) return params.explicit_value(key);
    return as_config_value("the default of " + params.name_of(key), fallback);
  }

  void read_warmup_steps(Section& params) {
    const std::optional<ConfigValue> steps = value_or_default(params, "warmup_num_steps", 1000);
    if (const GivenKey* ratio = given("warmup_ratio");
        steps && ratio != nullptr && config_.optimizer.warmup_ratio > 0) {
      refuse_contradiction(*steps, *ratio, "remove that, or write \"auto\" here");
    }
    supply("warmup_steps", steps);
  }

  // A run may stop before its schedule ends. Beyond the end it would learn nothing.
  std::optional<int64_t> read_total_steps(Section& params) {
    if (params.take("total_num_steps").is_null()) {
      throw InputError("scheduler.params.total_num_steps is missing; set it, or to \"auto\"");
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
    top.ignore({"activation_checkpointing",
                "aio",
                "checkpoint",
                "comet",
                "comms_logger",
                "communication_data_type",
                "compile",
                "csv_monitor",
                "datastates",
                "disable_allgather",
                "dump_state",
                "flops_profiler",
                "gradient_predivide_factor",
                "graph_harvesting",
                "log_level",
                "memory_breakdown",
                "nebula",
                "prescale_gradients",
                "seq_parallel_communication_data_type",
                "sparse_gradients",
                "steps_per_print",
                "tensorboard",
                "timers",
                "use_data_before_expert_parallelism",
                "vocabulary_size",
                "wall_clock_breakdown",
                "wandb",
                "zero_allow_untested_optimizer",
                "zero_force_ds_cpu_optimizer"});
    top.require_off({"autotuning", "compression_training", "curriculum_learning", "data_efficiency",
                     "dataloader_drop_last", "eigenvalue", "elasticity", "expert_parallel", "hybrid_engine",
                     "pipeline", "progressive_layer_drop", "sparse_attention", "tensor_parallel",
                     "weight_quantization"});
    top.require_default("gradient_allreduce_op", "mean");
    top.require_default("managed_gradient_accumulation", true);
    top.require_default("sequence_parallel_size", 1);
    top.refuse_the_rest();
  }

  void note_idle_keys() {
    constexpr size_t most_named = 3;
    const std::span<const std::string> idle = findings_.idle_keys;
    if (idle.empty()) return;
    note(fmt::format("these keys have no effect in zrun: {}{}",
                     fmt::join(idle.first(std::min(idle.size(), most_named)), ", "),
                     idle.size() > most_named ? fmt::format(" and {} more", idle.size() - most_named) : ""));
  }

  const GivenKeys& given_;
  Config& config_;
  Findings& findings_;
  std::set<std::string> supplied_;
};

}  // namespace

DeepSpeedOutcome apply_deepspeed_config(const Path& path, const GivenKeys& given, Config& config) {
  Findings findings{.file = path.string()};
  const Json root = read_relaxed_json(path, findings.faults);
  std::set<std::string> supplied = Translator(given, config, findings).translate(root);
  return {std::move(supplied), std::move(findings.faults)};
}

}  // namespace zrun
