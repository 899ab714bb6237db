#include "runtime/inputs/run_facts.h"

#include <fmt/ranges.h>

#include <map>

#include "core/hash.h"
#include "core/text.h"
#include "runtime/job.h"

namespace zrun {
namespace {

// Released checkpoints hold these names and spellings. To change a spelling, give it a new name.
using Settings = std::map<std::string, std::string>;

template <class Value>
std::string text(const Value& value) {
  return fmt::format("{}", value);
}

// What the tensors' names and shapes do not already say.
Settings model_settings(const DecoderSpec& spec) {
  std::vector<int64_t> windows;
  windows.reserve(spec.layers.size());
  for (const LayerSpec& layer : spec.layers) windows.push_back(layer.window);
  const auto bands = spec.rope.bands.value_or(RopeSpec::Llama3Bands{});
  return {{"head_dim", text(spec.head_size)},
          {"rms_norm_eps", text(spec.norm_epsilon)},
          {"rope_theta", text(spec.rope.theta)},
          {"rope_scaling", fmt::format("{} {} {} {}", spec.rope.factor, bands.low_frequency_factor,
                                       bands.high_frequency_factor, bands.original_length)},
          {"sliding_window", fmt::to_string(fmt::join(windows, " "))}};
}

Settings deepspeed_schedule_settings(const Schedule& schedule) {
  if (!schedule.deepspeed) return {};
  const DeepSpeedSchedule& own = *schedule.deepspeed;
  Settings settings{{"warmup_type", own.warms_up_linearly ? "linear" : "log"}};
  if (schedule.kind == ScheduleKind::cosine) {
    settings["warmup_min_ratio"] = text(own.warmup_min_ratio);
    settings["cos_min_ratio"] = text(own.cos_min_ratio);
  } else {
    settings["warmup_min_lr"] = text(own.warmup_min_lr);
  }
  if (schedule.kind != ScheduleKind::constant_with_warmup) {
    settings["total_num_steps"] = text(own.total_num_steps.value_or(schedule.total_steps));
  }
  return settings;
}

Settings lora_settings(const RunSetup& setup) {
  const std::optional<LoraSpec>& lora = setup.model.spec.lora;
  if (!lora) return {};
  return {{"base_model's weights", text(trim(setup.source.base_fingerprint))},
          {"lora_alpha", text(lora->scale * static_cast<double>(lora->rank))},
          {"lora_dropout", text(lora->dropout)},
          {"loraplus_lr_ratio", text(lora->b_rate_factor)}};
}

Settings training_settings(const RunSetup& setup) {
  const Config& config = setup.config;
  const Schedule& schedule = setup.plan.schedule();
  Settings settings{{"datasets", to_hex(setup.corpus.sha256())},
                    {"val_set_size", text(setup.order.validation_rows())},
                    {"shuffle_merged_datasets", text(config.shuffle_merged_datasets)},
                    {"sample_packing", config.sample_packing ? fmt::format("{} {} {}", config.sequence_len,
                                                                           config.packing.most_samples,
                                                                           config.packing.group_samples)
                                                             : "false"},
                    {"seed", text(config.seed)},
                    {"micro_batch_size", text(config.micro_batch_size)},
                    {"bf16", text(config.bf16)},
                    {"optimizer_state", text(type_name(config.state_type()))},
                    {"gradient_dtype", text(type_name(config.gradient_dtype))},
                    {"pad_token_id", text(setup.model.spec.padding_token)},
                    {"learning_rate", text(schedule.peak_rate)},
                    {"lr_scheduler", text(schedule.deepspeed ? deepspeed_schedule_name(schedule.kind)
                                                             : lr_scheduler_name(schedule.kind))},
                    {"warmup_steps", text(schedule.warmup_steps)},
                    {"max_steps", text(schedule.total_steps)},
                    {"adam_beta1", text(config.adamw.beta1)},
                    {"adam_beta2", text(config.adamw.beta2)},
                    {"adam_epsilon", text(config.adamw.epsilon)},
                    {"weight_decay", text(config.adamw.weight_decay)},
                    {"max_grad_norm", text(config.adamw.max_grad_norm)}};
  settings.merge(deepspeed_schedule_settings(schedule));
  settings.merge(lora_settings(setup));
  return settings;
}

// A resume may change these, but the ranks of one job must share them.
Settings job_settings(const RunSetup& setup) {
  const Config& config = setup.config;
  std::string shapes;
  for (const TensorInfo& tensor : setup.model.parameters.layout.tensors()) {
    shapes += fmt::format("{}{}", tensor.name, tensor.shape);
  }
  const auto& checkpoint = setup.source.checkpoint;
  return {{"base_model", to_hex(sha256(shapes))},
          {"reinit_weights", text(config.reinit_weights)},
          {"resume_from_checkpoint",
           checkpoint ? to_hex(sha256(checkpoint->manifest().SerializeAsString())) : ""},
          {"global_batch_size", text(setup.plan.global_batch_size())},
          {"zero_stage", text(config.zero_stage)},
          {"reduction", config.reduction == Reduction::ordered ? "ordered" : "native"},
          {"tf32", text(config.tf32)},
          {"profile", text(config.profile)},
          {"save_only_model", text(config.save_only_model)},
          {"eval_steps", text(setup.plan.evaluation_interval())},
          {"save_steps", text(setup.plan.save_interval())},
          {"zrun's version", ZRUN_VERSION}};
}

std::vector<std::string> changed_names(const Settings& now, const proto::RunFacts& saved) {
  std::vector<std::string> names;
  for (const proto::Setting& setting : saved.settings()) {
    const auto match = now.find(setting.name());
    if (match != now.end() && match->second != setting.value()) names.push_back(match->first);
  }
  return names;
}

void record(const Settings& settings, proto::RunFacts& facts) {
  for (const auto& [name, value] : settings) {
    proto::Setting& setting = *facts.add_settings();
    setting.set_name(name);
    setting.set_value(value);
  }
}

}  // namespace

proto::RunFacts describe_run(const RunSetup& setup) {
  proto::RunFacts facts;
  facts.set_global_batch_size(setup.plan.global_batch_size());
  record(model_settings(setup.model.spec), facts);
  record(training_settings(setup), facts);
  return facts;
}

void compare_with_checkpoint(const RunSetup& setup, const proto::Manifest& saved, ProgressDisplay& display) {
  if (const auto changed = changed_names(model_settings(setup.model.spec), saved.run()); !changed.empty()) {
    throw InputError(
        "the checkpoint is of another model than base_model: they differ in {}; set base_model to the one "
        "that it was trained from",
        fmt::join(changed, ", "));
  }
  if (saved.progress().step() < 0 || saved.progress().step() > setup.plan.total_steps()) {
    throw InputError(
        "the checkpoint is at step {}, but this run ends at step {}; raise max_steps or num_epochs",
        saved.progress().step(), setup.plan.total_steps());
  }
  if (const auto changed = changed_names(training_settings(setup), saved.run()); !changed.empty()) {
    display.say(fmt::format(
        "warning: {} changed since the checkpoint, so this run may differ from an uninterrupted one",
        fmt::join(changed, ", ")));
  }
}

void require_ranks_to_agree(const RunSetup& setup, Communicator& communicator) {
  Settings own = job_settings(setup);
  own.merge(model_settings(setup.model.spec));
  own.merge(training_settings(setup));
  proto::RunFacts facts;
  if (communicator.rank() == 0) record(own, facts);
  const std::string first = communicator.exchange(facts.SerializeAsString()).front();
  on_every_rank(communicator, [&] {
    expect(facts.ParseFromString(first), "rank 0's settings");
    if (const auto changed = changed_names(own, facts); !changed.empty()) {
      throw InputError("it differs from rank 0 in {}; give every host the same config, model and data",
                       fmt::join(changed, ", "));
    }
  });
}

}  // namespace zrun
