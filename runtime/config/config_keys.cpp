#include "runtime/config/config_keys.h"

#include <fmt/ranges.h>

#include <array>

#include "core/json.h"
#include "core/text.h"
#include "runtime/config/key_table.h"

namespace zrun {
namespace {

constexpr int64_t max_batch = int64_t{1} << 24;
constexpr int64_t max_count = 1'000'000'000'000;
constexpr int64_t max_seed = (int64_t{1} << 53) - 1;
constexpr int64_t max_threads = 1024;
constexpr int64_t max_lora_rank = 4096;

using Value = const ConfigValue&;

std::optional<double> interval(Value value) {
  const double steps = value.count_or_share();
  return steps > 0 ? std::optional(steps) : std::nullopt;
}

// As in transformers, 0 and -1 mean no limit.
std::optional<int64_t> limit(Value value) {
  const int64_t count = value.integer(-1, max_count);
  return count > 0 ? std::optional(count) : std::nullopt;
}

std::string as_json_object(Value value) {
  std::vector<std::string> members;
  for (const auto& [name, member] : value.members()) {
    members.push_back(Json(name).dump(-1, ' ', false, Json::error_handler_t::replace) + ":" +
                      member.scalar_as_json());
  }
  return fmt::format("{{{}}}", fmt::join(members, ","));
}

void set_target_modules(AdapterSection& lora, Value value) {
  if (value.is_off()) return;
  lora.target_modules = value.texts();
  lora.targets_linear |= std::erase(lora.target_modules, "all-linear") > 0;
}

void set_special_tokens(Config& config, Value value) {
  if (value.is_off()) return;
  for (const auto& [name, token] : value.members()) {
    if (token.is_off()) continue;
    if (name != "eos_token" && name != "bos_token" && name != "unk_token" && name != "pad_token") {
      throw UnsupportedKey(token.key());
    }
    config.data.special_tokens[name] = token.text();
  }
}

void accept_kernel_plugins(Value value) {
  if (value.is_off()) return;
  for (const std::string& plugin : value.texts()) {
    if (plugin.ends_with(".LigerPlugin") || plugin.ends_with(".CutCrossEntropyPlugin")) continue;
    throw UnsupportedKey("the plugin " + in_quotes(plugin));
  }
}

constexpr auto top_keys = std::to_array<Key<Config>>({
    {"base_model", [](Config& c, Value v) { c.model.base_model = v.path(); }},
    // axolotl writes these three into a resolved config. They are checked against the others.
    {"base_model_config", [](Config& /*config*/, Value v) { v.text(); }},
    {"tokenizer_config", [](Config& /*config*/, Value v) { v.text(); }},
    {"batch_size", [](Config& /*config*/, Value v) { v.integer(1, max_batch); }},
    {"reinit_weights", [](Config& c, Value v) { c.model.reinit_weights = v.flag(); }},
    {"bf16", [](Config& c, Value v) { c.model.bf16 = v.is("auto") || v.flag(); }},
    {"gradient_checkpointing", [](Config& c, Value v) { c.model.gradient_checkpointing = v.is("offload") || v.flag(); }},
    {"activation_offloading", [](Config& c, Value v) { c.model.activation_offloading = v.is("legacy") || (!v.is_off() && v.flag()); }},

    {"adapter", [](Config& c, Value v) { c.adapter.enabled = !v.is_off() && v.choice<bool>({{"lora", true}}, {"qlora"}); }},
    {"lora_r", [](Config& c, Value v) { if (!v.is_off()) c.adapter.rank = v.integer(1, max_lora_rank); }},
    {"lora_alpha", [](Config& c, Value v) { if (!v.is_off()) c.adapter.alpha = v.positive(); }},
    {"lora_dropout", [](Config& c, Value v) { c.adapter.dropout = v.is_off() ? 0 : v.fraction(); }},
    {"lora_target_linear", [](Config& c, Value v) { c.adapter.targets_linear |= !v.is_off() && v.flag(); }},
    {"lora_target_modules", [](Config& c, Value v) { set_target_modules(c.adapter, v); }},
    {"lora_model_dir", [](Config& c, Value v) { if (!v.is_off()) c.adapter.model_dir = v.path(); }},
    {"loraplus_lr_ratio", [](Config& c, Value v) { if (!v.is_off()) c.adapter.plus_ratio = v.positive(); }},
    {"peft_use_rslora", [](Config& c, Value v) { c.adapter.rank_stabilized = v.flag(); }},
    {"allow_other_base", [](Config& c, Value v) { c.adapter.allow_other_base = v.flag(); }},

    {"chat_template", [](Config& c, Value v) { set_template_name(c.data.chat_template, v); }},
    {"chat_template_jinja", [](Config& c, Value v) { set_template_jinja(c.data.chat_template, v); }},
    {"chat_template_kwargs", [](Config& c, Value v) { if (!v.is_off()) c.data.chat_template_kwargs = as_json_object(v); }},
    {"eot_tokens", [](Config& c, Value v) { if (!v.is_off()) c.data.eot_tokens = v.texts(); }},
    {"special_tokens", set_special_tokens},
    {"plugins", [](Config& /*config*/, Value v) { accept_kernel_plugins(v); }},
    {"train_on_inputs", [](Config& c, Value v) { c.data.train_on_inputs = !v.is_off() && v.flag(); }},
    {"sample_packing", [](Config& c, Value v) { c.data.sample_packing = !v.is_off() && v.flag(); }},
    {"sample_packing_bin_size", [](Config& c, Value v) { c.data.packing.most_samples = v.integer(1, max_batch); }},
    {"sample_packing_group_size", [](Config& c, Value v) { c.data.packing.group_samples = v.integer(1, max_count); }},
    {"datasets",
     [](Config& /*config*/, Value v) {
       if (!v.node().IsSequence()) v.reject("a list of entries such as '- path: data.jsonl'");
     }},
    {"dataset_prepared_path", [](Config& c, Value v) { c.data.dataset_prepared_path = v.path(); }},
    {"sequence_len", [](Config& c, Value v) { c.data.sequence_len = v.integer(2, max_batch); }},
    {"excess_length_strategy",
     [](Config& c, Value v) {
       c.data.excess_length_strategy = v.choice<ExcessLength>(
           {{"drop", ExcessLength::drop}, {"truncate", ExcessLength::truncate}, {"raise", ExcessLength::raise}});
     }},
    {"shuffle_merged_datasets", [](Config& c, Value v) { c.data.shuffle_merged_datasets = v.flag(); }},
    {"val_set_size", [](Config& c, Value v) { c.data.val_set_size = v.count_or_share(); }},
    {"seed", [](Config& c, Value v) { c.seed = v.integer(0, max_seed); }},

    {"micro_batch_size",
     [](Config& c, Value v) {
       c.batch.chooses_micro_batch_size = v.is("auto");
       if (!c.batch.chooses_micro_batch_size) c.batch.micro_batch_size = v.integer(1, max_batch);
     }},
    {"gradient_accumulation_steps", [](Config& c, Value v) { c.batch.gradient_accumulation_steps = v.integer(1, mebi); }},
    {"global_batch_size", [](Config& c, Value v) { c.batch.global_batch_size = v.integer(1, max_batch); }},
    {"num_epochs", [](Config& c, Value v) { c.batch.num_epochs = v.positive(); }},
    {"max_steps", [](Config& c, Value v) { c.batch.max_steps = limit(v); }},

    {"optimizer",
     [](Config& c, Value v) {
       v.require_one_of({"adamw_torch", "adamw_torch_fused", "adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit", "paged_adamw_32bit"}, {"adafactor", "sgd", "muon"});
       c.sharding.names_8bit_optimizer = to_lower_ascii(trim(v.text())).ends_with("8bit");
       if (v.is("paged_adamw_32bit") && !c.sharding.optimizer_state) c.sharding.optimizer_state = DType::f32;
     }},
    {"learning_rate", [](Config& c, Value v) { c.optimizer.learning_rate = v.non_negative(); }},
    {"lr_scheduler",
     [](Config& c, Value v) {
       c.optimizer.lr_scheduler = v.choice<ScheduleKind>({{"cosine", ScheduleKind::cosine},
                                                {"linear", ScheduleKind::linear},
                                                {"constant", ScheduleKind::constant},
                                                {"constant_with_warmup", ScheduleKind::constant_with_warmup}},
                                               {"cosine_with_restarts", "polynomial", "inverse_sqrt", "one_cycle", "rex"});
     }},
    {"warmup_steps", [](Config& c, Value v) { c.optimizer.warmup_steps = v.integer(0, max_count); }},
    {"warmup_ratio", [](Config& c, Value v) { c.optimizer.warmup_ratio = v.fraction(); }},
    {"adam_beta1", [](Config& c, Value v) { c.optimizer.adamw.beta1 = v.fraction(); }},
    {"adam_beta2", [](Config& c, Value v) { c.optimizer.adamw.beta2 = v.fraction(); }},
    {"adam_epsilon",
     [](Config& c, Value v) {
       constexpr double smallest = 1e-37;  // Anything less is zero in fp32, and an unused weight would get 0 / 0.
       c.optimizer.adamw.epsilon = v.positive();
       if (c.optimizer.adamw.epsilon < smallest) v.reject("1e-37 or more");
     }},
    {"weight_decay", [](Config& c, Value v) { c.optimizer.adamw.weight_decay = v.non_negative(); }},
    {"max_grad_norm", [](Config& c, Value v) { c.optimizer.adamw.max_grad_norm = v.non_negative(); }},
    {"loss_watchdog_threshold", [](Config& c, Value v) { if (!v.is_off()) c.optimizer.loss_watchdog_threshold = v.positive(); }},
    {"loss_watchdog_patience", [](Config& c, Value v) { if (!v.is_off()) c.optimizer.loss_watchdog_patience = v.integer(1, max_count); }},

    {"deepspeed",
     [](Config& c, Value v) {
       if (v.is_off()) return;
       if (!v.node().IsScalar() || v.is("true")) v.reject("the path of a ds_config.json");
       c.sharding.deepspeed = v.path();
     }},
    {"zero_stage", [](Config& c, Value v) { c.sharding.zero_stage = static_cast<int>(v.integer(0, 3)); }},
    {"optimizer_state",
     [](Config& c, Value v) {
       c.sharding.optimizer_state = v.choice<DType>({{"bf16", DType::bf16}, {"fp32", DType::f32}, {"int8", DType::int8}});
     }},
    {"gradient_dtype",
     [](Config& c, Value v) { c.sharding.gradient_dtype = v.choice<DType>({{"fp32", DType::f32}, {"bf16", DType::bf16}}); }},
    {"offload_optimizer", [](Config& c, Value v) { c.sharding.offload_optimizer = !v.is_off() && v.flag(); }},
    {"memory", [](Config& c, Value v) { if (!v.is("auto")) c.hardware.memory = v.bytes(); }},
    {"reduction",
     [](Config& c, Value v) {
       c.sharding.reduction = v.choice<Reduction>({{"ordered", Reduction::ordered}, {"native", Reduction::native}});
     }},
    {"device",
     [](Config& c, Value v) {
       c.hardware.device = v.is("cuda:0") ? DeviceKind::cuda : v.choice<std::optional<DeviceKind>>({{"auto", {}}, {"cpu", DeviceKind::cpu}, {"cuda", DeviceKind::cuda}});
     }},
    {"tf32", [](Config& c, Value v) { c.hardware.tf32 = !v.is_off(); }},
    {"ddp_timeout", [](Config& c, Value v) { c.hardware.ddp_timeout = std::chrono::seconds(v.integer(1, gibi)); }},
    {"peer_timeout",
     [](Config& c, Value v) {
       if (v.positive() < 1 || v.positive() > gibi) v.reject("a number of seconds, from 1");
       c.hardware.peer_timeout = std::chrono::milliseconds(std::llround(1000 * v.positive()));
     }},
    {"threads", [](Config& c, Value v) { c.hardware.threads = static_cast<int>(v.integer(1, max_threads)); }},

    {"output_dir", [](Config& c, Value v) { c.saving.output_dir = v.path(); }},
    {"overwrite_output_dir", [](Config& c, Value v) { c.saving.overwrite_output_dir = v.flag(); }},
    {"resume_from_checkpoint", [](Config& c, Value v) { if (!v.is("false")) c.saving.resume_from_checkpoint = v.text().starts_with("hf://") ? Path(v.text()) : v.path(); }},
    {"auto_resume_from_checkpoints", [](Config& c, Value v) { c.saving.auto_resume_from_checkpoints = v.flag(); }},
    {"save_only_model", [](Config& c, Value v) { c.saving.save_only_model = !v.is_off() && v.flag(); }},
    {"saves_per_epoch", [](Config& c, Value v) { if (!v.is_off()) c.saving.saves_per_epoch = limit(v); }},
    {"evals_per_epoch", [](Config& c, Value v) { if (!v.is_off()) c.logging.evals_per_epoch = limit(v); }},
    {"save_from_copy", [](Config& c, Value v) { c.saving.save_from_copy = v.flag(); }},
    {"save_first_step", [](Config& c, Value v) { c.saving.save_first_step = !v.is_off() && v.flag(); }},
    {"max_unsaved_minutes", [](Config& c, Value v) { c.saving.max_unsaved_minutes = v.is_off() ? 0 : v.positive(); }},
    {"final_save_timeout", [](Config& c, Value v) { c.saving.final_save_timeout = std::chrono::seconds(v.integer(0, gibi)); }},
    {"save_strategy",
     [](Config& c, Value v) {
       c.saving.save_strategy = v.is("false") ? SaveStrategy::never
                                       : v.choice<SaveStrategy>({{"no", SaveStrategy::never},
                                                                 {"steps", SaveStrategy::steps},
                                                                 {"epoch", SaveStrategy::epoch}},
                                                                {"best"});
     }},
    {"save_steps", [](Config& c, Value v) { c.saving.save_steps = interval(v); }},
    {"save_total_limit", [](Config& c, Value v) { c.saving.save_total_limit = limit(v); }},
    {"eval_steps", [](Config& c, Value v) { c.logging.eval_steps = interval(v); }},
    {"logging_steps", [](Config& c, Value v) { c.logging.logging_steps = interval(v); }},
    {"use_tensorboard", [](Config& c, Value v) { c.logging.use_tensorboard = !v.is_off() && v.flag(); }},
    {"profile", [](Config& c, Value v) { c.logging.profile = v.flag(); }},

    {"hub_model_id", [](Config& c, Value v) { c.publishing.hub_model_id = v.is_off() ? "" : v.text(); }},
    {"hub_private_repo", [](Config& c, Value v) { c.publishing.hub_private_repo = v.flag(); }},
    {"hub_strategy",
     [](Config& c, Value v) {
       c.publishing.hub_strategy = v.choice<HubStrategy>({{"all_checkpoints", HubStrategy::all_checkpoints}, {"checkpoint", HubStrategy::checkpoint},
                                               {"every_save", HubStrategy::every_save}, {"end", HubStrategy::end}});
     }},
    {"hub_overwrite", [](Config& c, Value v) { c.publishing.hub_overwrite = v.flag(); }},
    {"hub_total_limit", [](Config& c, Value v) { c.publishing.hub_total_limit = limit(v); }},
    {"hub_storage_limit", [](Config& c, Value v) { c.publishing.hub_storage_limit = v.bytes(); }},
});

}  // namespace

std::string_view lr_scheduler_name(ScheduleKind kind) {
  switch (kind) {
    case ScheduleKind::cosine: return "cosine";
    case ScheduleKind::linear: return "linear";
    case ScheduleKind::constant: return "constant";
    case ScheduleKind::constant_with_warmup: return "constant_with_warmup";
  }
  return "unknown";
}

KeyEffect apply_key(Config& config, const ConfigValue& value) {
  return apply_from<Config>(top_keys, foreign_top_keys, config, value);
}

void apply_key_as(Config& config, std::string_view key, const ConfigValue& value) {
  const auto* match = std::ranges::find(top_keys, key, &Key<Config>::name);
  expect(match != top_keys.end(), "a supported key");
  match->apply(config, value);
}

std::vector<std::string_view> supported_keys() { return names_of<Config>(top_keys); }

}  // namespace zrun
