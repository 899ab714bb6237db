// Translates axolotl's FSDP keys, of versions 1 and 2, into a ZeRO stage and offloading.

#include "core/text.h"
#include "runtime/config/config_checks.h"

namespace zrun {
namespace {

struct FsdpStrategy {
  int stage = 3;
  bool is_hybrid = false;
};

struct FsdpRequest {
  // In order of precedence.
  std::optional<FsdpStrategy> sharding_strategy;
  std::optional<FsdpStrategy> reshard_after_forward;
  FsdpStrategy listed_strategy;
  bool offloads = false;
  bool checkpoints_activations = false;
};

// Accelerate also numbers the strategies.
FsdpStrategy read_strategy(const ConfigValue& value) {
  return value.choice<FsdpStrategy>({{"full_shard", {3}},
                                     {"shard_grad_op", {2}},
                                     {"no_shard", {0}},
                                     {"hybrid_shard", {3, true}},
                                     {"hybrid_shard_zero2", {2, true}},
                                     {"1", {3}},
                                     {"2", {2}},
                                     {"3", {0}},
                                     {"4", {3, true}},
                                     {"5", {2, true}}});
}

void read_fsdp_options(const ConfigValue& value, FsdpRequest& request) {
  if (value.as_flag()) return;
  for (const std::string& text : value.texts()) {
    for (const std::string_view word : split_names(text)) {
      const ConfigValue option("each option of fsdp", YAML::Node(std::string(word)));
      request.offloads |= option.is("offload");
      if (word.empty() || option.is("offload") || option.is("auto_wrap")) continue;
      request.listed_strategy = read_strategy(option);
    }
  }
}

// The first line has the members that zrun acts on. The others tune FSDP, and cannot change the result.
constexpr std::string_view fsdp_members =
    "sharding_strategy reshard_after_forward offload_params cpu_offload activation_checkpointing "
    "auto_wrap_policy backward_prefetch backward_prefetch_policy cpu_offload_pin_memory "
    "cpu_ram_efficient_loading final_state_dict_type forward_prefetch limit_all_gathers min_num_params "
    "mixed_precision_policy state_dict_type sync_module_states transformer_layer_cls_to_wrap "
    "use_orig_params version";

void read_fsdp_members(const GivenKey& mapping, FsdpRequest& request, LeftoverKeys& leftovers) {
  const std::vector<std::string_view> known = split_names(fsdp_members);
  for (const auto& [written, value] : mapping.value.members()) {
    const std::string name = written.starts_with("fsdp_") ? written.substr(5) : written;
    if (!is_among(name, known)) {
      if (const std::optional<std::string_view> meant = meant_key(name, known)) {
        throw InputError("unknown key {}; did you mean '{}'?", in_quotes(value.key()), *meant);
      }
      leftovers.add(value.key(), mapping.place);
    } else if (value.node().IsNull()) {
      continue;
    } else if (name == "sharding_strategy") {
      request.sharding_strategy = read_strategy(value);
    } else if (name == "reshard_after_forward") {
      const std::optional<bool> reshards = value.as_flag();
      request.reshard_after_forward = reshards ? FsdpStrategy{*reshards ? 3 : 2} : read_strategy(value);
    } else if (name == "offload_params" || name == "cpu_offload") {
      request.offloads |= value.flag();
    } else if (name == "activation_checkpointing") {
      request.checkpoints_activations = value.flag();
    }
  }
}

}  // namespace

void offload_parameters(Config& config, const GivenKeys& given, std::string_view key) {
  if (!config.adapter.enabled) {
    config.notices.push_back(
        fmt::format("{} leaves trained weights on the device, because zrun offloads only an adapter's frozen "
                    "base; the result is the same, but device memory will be higher",
                    key));
  } else if (!given.contains("layer_offloading")) {
    config.model.layer_offloading = true;
  }
}

void apply_fsdp_keys(Config& config, const GivenKeys& given, LeftoverKeys& leftovers) {
  const GivenKey* const options = find_unless_off(given, "fsdp");
  const GivenKey* const members = find_unless_off(given, "fsdp_config");
  const GivenKey* const shards = find_unless_off(given, "dp_shard_size");
  if (options == nullptr && members == nullptr && (shards == nullptr || shards->value.positive() == 1)) {
    return;
  }
  if (config.sharding.deepspeed) {
    throw InputError("deepspeed and the FSDP keys both choose the sharding; keep the one that you want");
  }
  FsdpRequest request;
  if (options != nullptr) read_fsdp_options(options->value, request);
  if (members != nullptr) read_fsdp_members(*members, request, leftovers);

  // None of this changes the result, so zrun's own keys may override it.
  ShardingSection& sharding = config.sharding;
  const FsdpStrategy strategy =
      request.sharding_strategy.value_or(request.reshard_after_forward.value_or(request.listed_strategy));
  if (!given.contains("zero_stage")) sharding.zero_stage = strategy.stage;
  if (!given.contains("hybrid_sharding")) {
    sharding.hybrid_sharding = strategy.is_hybrid && sharding.zero_stage == 3;
  }
  config.notices.push_back(fmt::format("the FSDP keys run as ZeRO stage {}{}", sharding.zero_stage,
                                       sharding.hybrid_sharding ? ", with the weights on every host" : ""));
  if (request.offloads) {
    if (!given.contains("offload_optimizer")) sharding.offload_optimizer = true;
    offload_parameters(config, given, "FSDP's offload_params");
  }
  // FSDP's activation checkpointing replaces that of transformers, so configs turn the latter off beside it.
  const auto checkpointing = given.find("gradient_checkpointing");
  if (checkpointing == given.end() || !checkpointing->second.is_override) {
    config.model.gradient_checkpointing |= request.checkpoints_activations;
  }
  // Accelerate keeps FSDP's shards in fp32.
  if (!sharding.optimizer_state && !sharding.names_8bit_optimizer) sharding.optimizer_state = DType::f32;
}

}  // namespace zrun
