#include "runtime/train/setup/run_facts.h"

#include <fmt/ranges.h>

#include <map>

#include "comm/every_rank.h"
#include "core/hash.h"
#include "core/text.h"
#include "model/hf_config.h"
#include "runtime/config/config_keys.h"
#include "runtime/session/inputs/run_identity.h"
#include "runtime/session/inputs/vocabulary.h"

namespace zrun {
namespace {

constexpr const char* data_rules_setting = "data rules";  // The first release did not record it.

constexpr const char* warmup_setting = "the warm-up";

// Settings that are not named after a key, such as pad_token_id, identify the run.
OnResume resume_rule(const std::string& setting) {
  const Key<Config>* key = find_config_key(setting);
  return key != nullptr ? key->resume.on_change : OnResume::new_run;
}

// The keys that the key table records: those that a resume compares, or else those that only the ranks
// compare.
Settings key_settings(const Config& config, bool compared_on_resume) {
  Settings settings;
  for (const Key<Config>& key : config_keys()) {
    const auto [on_change, record] = key.resume;
    if (record != nullptr && (on_change != OnResume::allowed) == compared_on_resume) {
      settings[std::string(key.name)] = record(config);
    }
  }
  return settings;
}

// A key that records nothing while it is off was also off in a checkpoint from before zrun had that key.
std::vector<std::string> changed_since(const Settings& now, const proto::Manifest& saved) {
  proto::RunFacts then = saved.run();
  if (!setting_of(saved, "datasets").empty()) {
    for (const auto& [name, by_default] : key_settings(Config{}, true)) {
      if (by_default.empty() && std::ranges::count(then.settings(), name, &proto::Setting::name) == 0) {
        record_settings({{name, ""}}, then);
      }
    }
  }
  return changed_names(now, then);
}

Settings deepspeed_schedule_settings(const Schedule& schedule) {
  if (!schedule.deepspeed) return {};
  const DeepSpeedSchedule& own = *schedule.deepspeed;
  Settings settings{{"warmup_type", own.warms_up_linearly ? "linear" : "log"}};
  if (schedule.kind == ScheduleKind::cosine) {
    settings["warmup_min_ratio"] = fmt::to_string(own.warmup_min_ratio);
    settings["cos_min_ratio"] = fmt::to_string(own.cos_min_ratio);
  } else {
    settings["warmup_min_lr"] = fmt::to_string(own.warmup_min_lr);
  }
  if (schedule.kind != ScheduleKind::constant_with_warmup) {
    settings["total_num_steps"] = fmt::to_string(own.total_num_steps.value_or(schedule.total_steps));
  }
  return settings;
}

Settings lora_settings(const RunSetup& setup) {
  const std::optional<LoraSpec>& lora = setup.model.spec.lora;
  if (!lora) return {};
  Settings settings{{"lora_model_dir", setup.source.adapter_digest},
                    {"lora_dropout", fmt::to_string(lora->dropout)},
                    {"loraplus_lr_ratio", fmt::to_string(lora->b_learning_rate_factor)}};
  settings.merge(adapter_settings(setup.model.spec, setup.source));
  return settings;
}

// The warm-up as it was configured, because the resulting number of steps may depend on the run's length.
std::string configured_warmup(const Config& config) {
  if (config.optimizer.warmup_ratio > 0) {
    return fmt::format("a share of {}", config.optimizer.warmup_ratio.value_or(0));
  }
  return config.optimizer.warmup_steps || config.optimizer.warmup_ratio
             ? format_count(config.optimizer.warmup_steps.value_or(0), "step")
             : "the default";
}

// These are recorded and compared among the ranks, but they do not affect the result.
Settings other_settings(const RunSetup& setup) {
  const Config& config = setup.config;
  return {{std::string(base_name_setting), setup.origin.is_on_hub() ? config.model.base_model.string() : ""},
          {data_rules_setting, fmt::to_string(data_rules)},
          {"loss_watchdog", config.optimizer.loss_watchdog_threshold
                                ? fmt::format("{} {}", *config.optimizer.loss_watchdog_threshold,
                                              config.optimizer.loss_watchdog_patience)
                                : ""}};
}

Settings training_settings(const RunSetup& setup) {
  const Config& config = setup.config;
  const Schedule& schedule = setup.plan().schedule();
  // These depend on more than the config. The digest of the samples covers all keys that change them.
  // For a stream, those are the samples of its first shard, and the digest of its files stands for the rest.
  const std::string files = setup.stream ? setup.stream->shards().sha256() : "";
  Settings settings{{"datasets", to_hex(setup.corpus.sha256() + files)},
                    {"val_set_size", fmt::to_string(setup.order.validation_samples())},
                    {"test_datasets", setup.test_corpus ? to_hex(setup.test_corpus->sha256()) : ""},
                    {"pad_token_id", fmt::to_string(setup.model.spec.padding_token)},
                    {"warmup_steps", fmt::to_string(schedule.warmup_steps)},
                    {warmup_setting, configured_warmup(config)},
                    {"max_steps", fmt::to_string(schedule.total_steps)}};
  settings.merge(key_settings(config, true));
  settings.merge(deepspeed_schedule_settings(schedule));
  settings.merge(lora_settings(setup));
  settings.merge(vocabulary_settings(setup.model));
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

// With other data or another schedule, a checkpoint is the start of a new run.
std::string choose_run_id(const RunSetup& setup, const proto::RunFacts& facts) {
  std::string origin;
  if (setup.source.checkpoint) {
    const proto::Manifest& saved = setup.source.checkpoint->manifest();
    if (saved.run().deepspeed_version().empty() && differences_from_run(setup, saved).empty()) {
      return run_id_of(saved);
    }
    origin = fmt::format("{} {}", run_id_of(saved), saved.progress().step());
  }
  return make_run_id(facts.SerializeAsString() + shapes_digest(setup) + origin);
}

// A resume may change these, but the ranks of one job must share them.
Settings job_settings(const RunSetup& setup) {
  const Config& config = setup.config;
  const auto& checkpoint = setup.source.checkpoint;
  Settings settings{{"base_model", shapes_digest(setup)},
                    {"reinit_weights", fmt::to_string(config.model.reinit_weights)},
                    {"resume_from_checkpoint",
                     checkpoint ? to_hex(sha256(checkpoint->manifest().SerializeAsString())) : ""},
                    {"global_batch_size", fmt::to_string(setup.plan().global_batch_size())},
                    {"eval_steps", fmt::to_string(setup.plan().evaluation_interval())},
                    {"save_steps", fmt::to_string(setup.plan().save_interval())},
                    {"zrun's version", ZRUN_VERSION}};
  settings.merge(key_settings(config, false));
  return settings;
}

bool has_seen_same_tokens(const RunSetup& setup, const proto::Progress& progress) {
  int64_t tokens = 0;
  for (int64_t step = 1; step <= std::min(progress.step(), setup.plan().total_steps()); ++step) {
    tokens += setup.batches->for_step(step).count_tokens().total;
  }
  return tokens == progress.tokens_total();
}

bool has_earlier_data_rules(const proto::Manifest& saved) {
  return setting_of(saved, data_rules_setting).empty();
}

// The first release masked chats differently, so its digest of the same files differs from today's. For its
// checkpoints, this compares the number of tokens seen instead. Returns whether it removed "datasets" from
// `changed`.
bool accept_new_masks(std::vector<std::string>& changed, const RunSetup& setup,
                      const proto::Manifest& saved) {
  return std::ranges::count(changed, "datasets") > 0 && has_earlier_data_rules(saved) &&
         std::ranges::count(setup.config.data.datasets, RowType::chat, &DatasetSource::type) > 0 &&
         has_seen_same_tokens(setup, saved.progress()) && std::erase(changed, "datasets") > 0;
}

// The key table's rule, with two exceptions that depend on other settings.
bool may_change_within_run(const std::string& name, const std::vector<std::string>& changed,
                           const Config& config) {
  const bool has_other_length = std::ranges::count(changed, "max_steps") > 0;
  if (name == "warmup_steps" || name == "total_num_steps") return has_other_length;
  // The micro-batch size decides which samples form a pack.
  if (name == "micro_batch_size" && config.data.sample_packing) return false;
  return resume_rule(name) == OnResume::warns;
}

void require_same_run(const RunSetup& setup, const SavedState& checkpoint) {
  const std::string differences = differences_from_run(setup, checkpoint.manifest());
  if (differences.empty()) return;
  const bool may_be_read_differently =
      has_earlier_data_rules(checkpoint.manifest()) && differences.find("datasets") != std::string::npos;
  throw InputError(
      "{0} belongs to another run, which differs in {1}{3}; to start a new run, choose another "
      "output_dir{2}; to resume from that checkpoint with the new settings, add --resume_from_checkpoint={0}",
      checkpoint.folder().string(), differences,
      setup.config.saving.overwrite_output_dir || setup.config.saving.resume_from_checkpoint
          ? " or turn auto_resume_from_checkpoints off"
          : "",
      may_be_read_differently
          ? " (an earlier version of zrun saved it, and may have read the same files differently)"
          : "");
}

}  // namespace

std::string differences_from_run(const RunSetup& setup, const proto::Manifest& saved) {
  Settings now = training_settings(setup);
  now.merge(arithmetic_settings(setup.model.spec));
  std::vector<std::string> changed = changed_since(now, saved);
  accept_new_masks(changed, setup, saved);
  std::vector<std::string> refused;
  for (const std::string& name : changed) {
    if (!may_change_within_run(name, changed, setup.config)) refused.push_back(name);
  }
  if (std::ranges::count(refused, "warmup_steps") > 0) std::erase(refused, warmup_setting);
  return describe_changes(refused, now, saved);
}

proto::RunFacts describe_run(const RunSetup& setup) {
  proto::RunFacts facts;
  facts.set_global_batch_size(setup.plan().global_batch_size());
  record_settings(arithmetic_settings(setup.model.spec), facts);
  record_settings(training_settings(setup), facts);
  facts.set_run_id(choose_run_id(setup, facts));
  record_settings(other_settings(setup), facts);
  record_settings({{std::string(named_checkpoint_setting), named_checkpoint_digest(setup.config)}}, facts);
  return facts;
}

bool compare_with_checkpoint(const RunSetup& setup, const SavedState& checkpoint, Feedback& feedback) {
  const proto::Manifest& saved = checkpoint.manifest();
  const Settings now = training_settings(setup);
  std::vector<std::string> changed = changed_since(now, saved);
  const bool has_new_masks = accept_new_masks(changed, setup, saved);
  require_same_meaning(
      {arithmetic_settings(setup.model.spec), adapter_settings(setup.model.spec, setup.source)}, checkpoint);
  for (const std::string& name : changed) {
    if (resume_rule(name) != OnResume::stops) continue;
    throw InputError("cannot resume {} with a different {}; restore the old value, or start a new run",
                     checkpoint.folder().string(), describe_changes({name}, now, saved));
  }
  if (setup.source.resumes_automatically) require_same_run(setup, checkpoint);
  if (saved.progress().step() < 0 || saved.progress().step() > setup.plan().total_steps()) {
    throw InputError(
        "the checkpoint is at step {}, but this run ends at step {}; raise max_steps or num_epochs",
        saved.progress().step(), setup.plan().total_steps());
  }
  if (const std::string differences = differences_from_run(setup, saved);
      !differences.empty() && saved.progress().step() == setup.plan().total_steps()) {
    throw InputError(
        "the checkpoint is at this run's last step, so nothing would be trained with the new {}; raise "
        "max_steps or "
        "num_epochs, or name an earlier checkpoint",
        differences);
  }
  if (has_new_masks) {
    feedback.notify(
        note("an earlier version of zrun saved this checkpoint, so the datasets were compared only by their "
             "number of tokens; from now on, each trained turn is masked as 'zrun preview' shows"));
  }
  std::vector<std::string> named = changed;
  std::erase(named, warmup_setting);  // If it has an effect, warmup_steps is listed.
  if (!named.empty()) {
    feedback.notify(
        warning("{} changed since the checkpoint, so this run may differ from an uninterrupted one",
                fmt::join(named, ", ")));
  }
  return std::ranges::count(changed_names(other_settings(setup), saved.run()), "loss_watchdog") > 0 ||
         !std::ranges::all_of(changed, [&](const std::string& name) {
           return may_change_within_run(name, changed, setup.config);
         });
}

void require_ranks_to_agree(const RunSetup& setup, JobControl& job) {
  Settings own = job_settings(setup);
  own.merge(arithmetic_settings(setup.model.spec));
  own.merge(training_settings(setup));
  own.merge(other_settings(setup));
  proto::RunFacts facts;
  if (job.rank() == 0) record_settings(own, facts);
  const std::string first = job.exchange(facts.SerializeAsString()).front();
  on_every_rank(job, [&] {
    expect(facts.ParseFromString(first), "rank 0's settings");
    if (const auto changed = changed_names(own, facts); !changed.empty()) {
      throw InputError("it differs from rank 0 in {}; give every host the same config, model and data",
                       fmt::join(changed, ", "));
    }
  });
}

}  // namespace zrun
