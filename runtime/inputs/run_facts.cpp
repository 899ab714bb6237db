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

constexpr const char* data_rules_setting = "data rules";  // The first release did not record it.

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

// What gives an adapter's stored numbers their meaning, beside their names and shapes.
Settings adapter_settings(const RunSetup& setup) {
  const std::optional<LoraSpec>& lora = setup.model.spec.lora;
  if (!lora || !setup.source.base) return {};
  return {{"base_model's weights", text(trim(sampled_base_record(*setup.source.base)))},
          {std::string(base_weights_setting), setup.source.base_digest},
          {"lora_alpha", text(lora->scale * static_cast<double>(lora->rank))}};
}

Settings lora_settings(const RunSetup& setup) {
  const std::optional<LoraSpec>& lora = setup.model.spec.lora;
  if (!lora) return {};
  Settings settings{{"lora_model_dir", setup.source.adapter_digest},
                    {"lora_dropout", text(lora->dropout)},
                    {"loraplus_lr_ratio", text(lora->b_rate_factor)}};
  settings.merge(adapter_settings(setup));
  return settings;
}

// As it was given: the number of steps that follows from it may depend on the run's length.
std::string configured_warmup(const Config& config) {
  if (config.warmup_ratio > 0) return fmt::format("a share of {}", config.warmup_ratio.value_or(0));
  return config.warmup_steps || config.warmup_ratio ? format_count(config.warmup_steps.value_or(0), "step")
                                                    : "the default";
}

// These are recorded and compared among the ranks, but a change of one makes no other result.
Settings other_settings(const RunSetup& setup) {
  const Config& config = setup.config;
  return {{std::string(base_name_setting), setup.origin.is_on_hub() ? config.base_model.string() : ""},
          {data_rules_setting, text(data_rules)},
          {"loss_watchdog",
           config.loss_watchdog_threshold
               ? fmt::format("{} {}", *config.loss_watchdog_threshold, config.loss_watchdog_patience)
               : ""}};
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
                    {"the warm-up", configured_warmup(config)},
                    {"max_steps", text(schedule.total_steps)},
                    {"adam_beta1", text(config.adamw.beta1)},
                    {"adam_beta2", text(config.adamw.beta2)},
                    {"adam_epsilon", text(config.adamw.epsilon)},
                    {"weight_decay", text(config.adamw.weight_decay)},
                    {"max_grad_norm", text(config.adamw.max_grad_norm)}};
  settings.merge(deepspeed_schedule_settings(schedule));
  settings.merge(lora_settings(setup));
  if (!setup.source.base_digest.empty()) {
    settings[std::string(base_weights_setting)] = setup.source.base_digest;
  }
  return settings;
}

std::string shapes_digest(const RunSetup& setup) {
  std::string shapes;
  for (const TensorInfo& tensor : setup.model.parameters.layout.tensors()) {
    shapes += fmt::format("{}{}", tensor.name, tensor.shape);
  }
  return to_hex(sha256(shapes));
}

std::string short_digest(std::string_view facts) { return to_hex(sha256(facts)).substr(0, 16); }

// A checkpoint of an earlier release or of DeepSpeed has no id, so what is known of its tensors stands for
// one.
std::string run_id_of(const proto::Manifest& saved) {
  if (!saved.run().run_id().empty()) return saved.run().run_id();
  std::string facts = saved.run().SerializeAsString() + saved.progress().SerializeAsString();
  for (const proto::FileRecord& file : saved.files()) {
    if (file.name().ends_with(".safetensors")) facts += sha256(file.SerializeAsString());
  }
  return short_digest(facts);
}

// With other data or another schedule, a checkpoint is the start of a new run.
std::string run_id_of(const RunSetup& setup, const proto::RunFacts& facts) {
  std::string origin;
  if (setup.source.checkpoint) {
    const proto::Manifest& saved = setup.source.checkpoint->manifest();
    if (saved.run().deepspeed_version().empty() && differences_from_run(setup, saved).empty()) {
      return run_id_of(saved);
    }
    origin = fmt::format("{} {}", run_id_of(saved), saved.progress().step());
  }
  return short_digest(facts.SerializeAsString() + shapes_digest(setup) + origin);
}

// A resume may change these, but the ranks of one job must share them.
Settings job_settings(const RunSetup& setup) {
  const Config& config = setup.config;
  const auto& checkpoint = setup.source.checkpoint;
  return {{"base_model", shapes_digest(setup)},
          {"reinit_weights", text(config.reinit_weights)},
          {"resume_from_checkpoint",
           checkpoint ? to_hex(sha256(checkpoint->manifest().SerializeAsString())) : ""},
          {"global_batch_size", text(setup.plan.global_batch_size())},
          {"zero_stage", text(config.zero_stage)},
          {"reduction", config.reduction == Reduction::ordered ? "ordered" : "native"},
          {"tf32", text(config.tf32)},
          {"profile", text(config.profile)},
          {"save_only_model", text(config.save_only_model)},
          {"save_first_step", text(config.save_first_step)},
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

bool has_seen_same_tokens(const RunSetup& setup, const proto::Progress& progress) {
  int64_t tokens = 0;
  for (int64_t step = 1; step <= std::min(progress.step(), setup.plan.total_steps()); ++step) {
    tokens += setup.batches->for_step(step).count_tokens().total;
  }
  return tokens == progress.tokens_total();
}

bool has_earlier_data_rules(const proto::Manifest& saved) {
  return setting_of(saved, data_rules_setting).empty();
}

// A checkpoint knows its data by a digest of the samples, and today's rules mask the same chats otherwise.
// So the count of tokens so far stands in for an earlier digest. Returns whether it removed "datasets".
bool excuse_new_masks(std::vector<std::string>& changed, const RunSetup& setup,
                      const proto::Manifest& saved) {
  return std::ranges::count(changed, "datasets") > 0 && has_earlier_data_rules(saved) &&
         std::ranges::count(setup.config.datasets, RowType::chat, &DatasetSource::type) > 0 &&
         has_seen_same_tokens(setup, saved.progress()) && std::erase(changed, "datasets") > 0;
}

void record(const Settings& settings, proto::RunFacts& facts) {
  for (const auto& [name, value] : settings) {
    proto::Setting& setting = *facts.add_settings();
    setting.set_name(name);
    setting.set_value(value);
  }
}

// As "learning_rate (0.001 then, 0.0001 now)". A digest would tell the reader nothing.
std::string describe_changes(const std::vector<std::string>& names, const Settings& now,
                             const proto::Manifest& saved) {
  constexpr size_t longest_value = 32;
  std::vector<std::string> changes;
  for (const std::string& name : names) {
    const std::string_view then = setting_of(saved, name);
    const bool is_digest = std::max(then.size(), now.at(name).size()) > longest_value;
    std::string change = name.starts_with("base_model") ? "base_model's weights" : name;
    if (!is_digest) change += fmt::format(" ({} then, {} now)", printable_line(then), now.at(name));
    if (std::ranges::count(changes, change) == 0) changes.push_back(std::move(change));
  }
  return fmt::to_string(fmt::join(changes, ", "));
}

// A run stays the same run at another length, and with other ways to save memory.
bool may_change_in_a_run(const std::string& name, const std::vector<std::string>& changed,
                         const Config& config) {
  const bool has_other_length = std::ranges::count(changed, "max_steps") > 0;
  if (name == "warmup_steps" || name == "total_num_steps") return has_other_length;
  if (name == "micro_batch_size") return !config.sample_packing;  // It decides which samples form a pack.
  return name == "max_steps" || name == "optimizer_state" || name == "gradient_dtype";
}

void require_same_run(const RunSetup& setup, const SavedState& checkpoint) {
  const std::string differences = differences_from_run(setup, checkpoint.manifest());
  if (differences.empty()) return;
  const bool may_be_read_differently =
      has_earlier_data_rules(checkpoint.manifest()) && differences.find("datasets") != std::string::npos;
  throw InputError(
      "{0} is of another run, which differs in {1}{3}; for a new run, choose another output_dir{2}, or to "
      "continue "
      "that checkpoint with these settings, add --resume_from_checkpoint={0}",
      checkpoint.folder().string(), differences,
      setup.config.overwrite_output_dir || setup.config.resume_from_checkpoint
          ? " or turn auto_resume_from_checkpoints off"
          : "",
      may_be_read_differently ? " (an earlier zrun saved it, and may have made other rows of the same files)"
                              : "");
}

}  // namespace

std::string differences_from_run(const RunSetup& setup, const proto::Manifest& saved) {
  Settings now = training_settings(setup);
  now.merge(model_settings(setup.model.spec));
  std::vector<std::string> changed = changed_names(now, saved.run());
  excuse_new_masks(changed, setup, saved);
  std::vector<std::string> refused;
  for (const std::string& name : changed) {
    if (!may_change_in_a_run(name, changed, setup.config)) refused.push_back(name);
  }
  if (std::ranges::count(refused, "warmup_steps") > 0) std::erase(refused, "the warm-up");
  return describe_changes(refused, now, saved);
}

proto::RunFacts describe_run(const RunSetup& setup) {
  proto::RunFacts facts;
  facts.set_global_batch_size(setup.plan.global_batch_size());
  record(model_settings(setup.model.spec), facts);
  record(training_settings(setup), facts);
  facts.set_run_id(run_id_of(setup, facts));
  record(other_settings(setup), facts);
  record({{std::string(named_checkpoint_setting), named_checkpoint_digest(setup.config)}}, facts);
  return facts;
}

bool compare_with_checkpoint(const RunSetup& setup, const SavedState& checkpoint, ProgressDisplay& display) {
  const proto::Manifest& saved = checkpoint.manifest();
  const Settings now = training_settings(setup);
  std::vector<std::string> altered = changed_names(now, saved.run());
  const bool has_new_masks = excuse_new_masks(altered, setup, saved);
  if (const auto changed = changed_names(model_settings(setup.model.spec), saved.run()); !changed.empty()) {
    throw InputError(
        "the checkpoint is of another model than base_model: they differ in {}; set base_model to the one "
        "that it was trained from",
        fmt::join(changed, ", "));
  }
  if (const auto changed = changed_names(adapter_settings(setup), saved.run()); !changed.empty()) {
    throw InputError(
        "the adapter in {} would mean something else in this run, which differs in {}; set base_model, "
        "lora_alpha and peft_use_rslora as they were, or train a new adapter in another output_dir",
        checkpoint.folder().string(), describe_changes(changed, now, saved));
  }
  if (setup.source.resumes_automatically) require_same_run(setup, checkpoint);
  if (saved.progress().step() < 0 || saved.progress().step() > setup.plan.total_steps()) {
    throw InputError(
        "the checkpoint is at step {}, but this run ends at step {}; raise max_steps or num_epochs",
        saved.progress().step(), setup.plan.total_steps());
  }
  if (const std::string differences = differences_from_run(setup, saved);
      !differences.empty() && saved.progress().step() == setup.plan.total_steps()) {
    throw InputError(
        "the checkpoint is at this run's last step, so nothing would be trained with the new {}; raise "
        "max_steps or "
        "num_epochs, or name an earlier checkpoint",
        differences);
  }
  if (has_new_masks) {
    display.say(
        "note: an earlier zrun saved this checkpoint, so the datasets were compared by their count of tokens "
        "alone; from here on, each trained turn is masked as 'zrun preview' shows");
  }
  std::vector<std::string> named = altered;
  std::erase(named, "the warm-up");  // warmup_steps says whether that matters.
  if (!named.empty()) {
    display.say(fmt::format(
        "warning: {} changed since the checkpoint, so this run may differ from an uninterrupted one",
        fmt::join(named, ", ")));
  }
  return std::ranges::count(changed_names(other_settings(setup), saved.run()), "loss_watchdog") > 0 ||
         !std::ranges::all_of(altered, [&](const std::string& name) {
           return may_change_in_a_run(name, altered, setup.config);
         });
}

void require_ranks_to_agree(const RunSetup& setup, Communicator& communicator) {
  Settings own = job_settings(setup);
  own.merge(model_settings(setup.model.spec));
  own.merge(training_settings(setup));
  own.merge(other_settings(setup));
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
