#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "core/message.h"
#include "data/packing.h"
#include "data/source.h"
#include "data/tokenizer/token_changes.h"
#include "sharding/optimizer.h"
#include "sharding/schedule.h"

namespace zrun {

constexpr int64_t max_micro_batch_tokens = int64_t{1} << 24;

enum class SaveStrategy { never, steps, epoch, best };
enum class EvalStrategy { never, steps, epoch };
enum class HubStrategy { end, every_save, checkpoint, all_checkpoints };

// The keys chat_template and chat_template_jinja, at the top level or in a dataset.
struct TemplateChoice {
  std::string name;  // Empty if it is not given.
  std::optional<TemplateText> jinja;

  // Returns nothing if the tokenizer's template applies.
  std::optional<TemplateText> text() const;
};

// Most members are named after their keys, which config_keys.cpp describes.

struct ModelSection {
  Path base_model;
  bool reinit_weights = false;
  bool bf16 = true;
  bool gradient_checkpointing = false;
  bool activation_offloading = false;
  std::vector<std::string> unfrozen_parameters;
  double neftune_noise_alpha = 0;
  int64_t neftune_length = 0;  // The length that axolotl would pad to, or 0 for the longest sample's.
  bool layer_offloading = false;
  std::optional<bool> tiled_mlp;     // If it is absent, micro_batch_size: auto may turn it on.
  int64_t tiled_mlp_num_shards = 0;  // 0 for tiles of the default size.

  bool is_tiled() const { return tiled_mlp.value_or(false); }
  DType weight_type() const { return bf16 ? DType::bf16 : DType::f32; }
};

struct VocabularySection {
  TokenChanges changes;
  bool rounds_to_32 = false;
  bool mean_resizing = true;
  bool shrinks = false;
  // Not a key. On a resume it is the checkpoint's vocabulary size, where 0 stands for that of base_model.
  std::optional<int64_t> resumed_rows;
};

struct AdapterSection {
  bool enabled = false;
  std::optional<int64_t> rank;
  std::optional<double> alpha;
  std::optional<double> dropout;
  std::optional<double> plus_ratio;
  std::optional<bool> rank_stabilized;
  bool targets_linear = false;
  std::vector<std::string> target_modules;
  std::optional<Path> model_dir;
  bool allow_other_base = false;
  std::vector<std::string> modules_to_save;
  std::map<std::string, std::vector<int64_t>> token_rows;  // A plain list has the empty name.
  bool is_qlora = false;
  std::optional<bool> load_in_4bit;
  bool load_in_8bit = false;
  bool double_quantization = true;
  std::vector<std::string> unquantized_modules;

  std::optional<DType> quantized_type() const {
    if (load_in_4bit.value_or(is_qlora)) return double_quantization ? DType::nf4 : DType::nf4_f32_scales;
    return load_in_8bit ? std::optional(DType::int8_weights) : std::nullopt;
  }
};

struct DataSection {
  std::vector<DatasetSource> datasets;  // The next four keys are already applied to them.
  TemplateChoice chat_template;
  std::string chat_template_kwargs = "{}";
  std::vector<std::string> eot_tokens;
  bool train_on_inputs = false;
  std::string default_system_message;  // Also applied to the datasets.
  bool group_by_length = false;
  bool streaming = false;  // Also set by pretraining_dataset, whose entries are in `datasets`.
  int64_t streaming_shard_size = 64 * mebi;
  bool sample_packing = false;
  PackingOptions packing;
  Path dataset_prepared_path = "last_run_prepared";
  int64_t sequence_len = 512;
  std::optional<ExcessLength> excess_length_strategy;  // By default long rows are dropped, unless most are.
  bool shuffle_merged_datasets = true;
  double val_set_size = 0;
  std::vector<DatasetSource> test_datasets;
};

struct BatchSection {
  int64_t micro_batch_size = 1;
  bool chooses_micro_batch_size = false;
  std::optional<int64_t> gradient_accumulation_steps;
  std::optional<int64_t> global_batch_size;
  double num_epochs = 1;
  std::optional<int64_t> max_steps;
};

struct OptimizerSection {
  double learning_rate = 0;
  ScheduleKind lr_scheduler = ScheduleKind::cosine;
  std::optional<int64_t> warmup_steps;
  std::optional<double> warmup_ratio;
  std::optional<DeepSpeedSchedule> deepspeed_schedule;
  ScheduleShape schedule_shape;
  AdamWSettings adamw;
  std::optional<double> loss_watchdog_threshold;
  int64_t loss_watchdog_patience = 3;
};

struct ShardingSection {
  std::optional<Path> deepspeed;  // Its settings are already applied to the other members.
  int zero_stage = 2;
  std::optional<DType> optimizer_state;
  bool names_8bit_optimizer = false;
  DType gradient_dtype = DType::f32;
  bool offload_optimizer = false;
  Reduction reduction = Reduction::ordered;
  bool hybrid_sharding = false;
};

struct HardwareSection {
  std::optional<int64_t> memory;
  std::optional<DeviceKind> device;  // Absent for "auto".
  std::optional<int> threads;
  bool tf32 = false;
  std::chrono::seconds ddp_timeout{1800};
  std::optional<std::chrono::milliseconds> peer_timeout;
};

struct SavingSection {
  Path output_dir = "model-out";
  bool overwrite_output_dir = false;
  std::optional<Path> resume_from_checkpoint;
  bool auto_resume_from_checkpoints = false;
  bool save_only_model = false;
  bool save_from_copy = false;
  bool save_first_step = false;
  double max_unsaved_minutes = 30;  // 0 for no limit.
  std::chrono::seconds final_save_timeout{3600};
  std::optional<SaveStrategy> save_strategy;
  std::optional<int64_t> save_total_limit;
  std::optional<double> save_steps;        // A number of steps, or below 1 a fraction of the run.
  std::optional<int64_t> saves_per_epoch;  // Already applied to save_steps.

  bool keeps_rolling_checkpoint() const {
    return max_unsaved_minutes > 0 && save_strategy != SaveStrategy::never && !save_only_model;
  }
};

struct LoggingSection {
  // Each is a number of steps, or below 1 a fraction of the run.
  std::optional<double> eval_steps;
  std::optional<double> logging_steps;
  std::optional<int64_t> evals_per_epoch;  // Already applied to eval_steps.
  bool use_tensorboard = false;
  bool profile = false;
};

struct EvaluationSection {
  std::optional<EvalStrategy> eval_strategy;
  std::optional<int64_t> early_stopping_patience;
  bool load_best_model_at_end = false;
  std::string metric_for_best_model;  // eval_loss or eval_ppl. Empty if the run does not compare evaluations.
  bool greater_is_better = false;

  bool tracks_best() const { return !metric_for_best_model.empty(); }
  // As in axolotl, early stopping implies it.
  bool loads_best() const { return load_best_model_at_end || early_stopping_patience.has_value(); }
};

// The keys generate_samples, num_generation_samples and generation_*.
struct GenerationSection {
  bool enabled = false;  // If so, the session has a KV cache.
  int64_t samples = 3;
  int64_t max_new_tokens = 50;
  bool do_sample = true;
  double temperature = 0.7;
  int64_t top_k = 0;
  double top_p = 1;
  double prompt_ratio = 0.5;
};

// A text is empty if its key is not given.
struct TrackingSection {
  std::optional<bool> use_wandb;
  std::string wandb_project;
  std::string wandb_entity;
  std::string wandb_name;
  std::string wandb_run_id;
  std::string wandb_mode;
  std::optional<bool> use_mlflow;
  std::string mlflow_tracking_uri;  // It may hold a password.
  std::string mlflow_experiment_name;
  std::string mlflow_run_name;
  std::chrono::seconds timeout{60};
  std::string settings = "{}";  // The config that the trackers show, as JSON without secrets.
  std::string send_command;     // The shell command that sends this run's log later.

  bool logs_to_wandb() const {
    return use_wandb.value_or(!wandb_project.empty()) && wandb_mode != "disabled";
  }
  bool logs_to_mlflow() const { return use_mlflow.value_or(!mlflow_experiment_name.empty()); }
  bool has_tracker() const { return logs_to_wandb() || logs_to_mlflow(); }
};

struct PublishingSection {
  std::string hub_model_id;  // Empty for none.
  std::optional<bool> hub_private_repo;
  std::optional<HubStrategy> hub_strategy;
  bool hub_overwrite = false;
  std::optional<int64_t> hub_total_limit;
  std::optional<int64_t> hub_storage_limit;

  bool publishes_saves() const { return !hub_model_id.empty() && hub_strategy != HubStrategy::end; }
  // Whether each save also uploads the model so far, as transformers does.
  bool publishes_unfinished_models() const { return publishes_saves() && hub_strategy.has_value(); }
};

// A run's settings. Code that needs one section takes only that section.
struct Config {
  ModelSection model;
  VocabularySection vocabulary;
  AdapterSection adapter;
  DataSection data;
  BatchSection batch;
  OptimizerSection optimizer;
  ShardingSection sharding;
  HardwareSection hardware;
  SavingSection saving;
  LoggingSection logging;
  EvaluationSection evaluation;
  GenerationSection generation;
  TrackingSection tracking;
  PublishingSection publishing;
  uint64_t seed = 42;
  bool strict = false;

  std::vector<std::string> notices;
  std::vector<std::string> warnings;

  void show_messages(const Notify& notify) const {
    for (const std::string& text : notices) notify(note("{}", text));
    for (const std::string& text : warnings) notify(warning("{}", text));
  }

  bool evaluates() const {
    return (data.val_set_size > 0 || !data.test_datasets.empty()) &&
           evaluation.eval_strategy != EvalStrategy::never;
  }
  bool saves_best() const { return evaluation.tracks_best() && saving.save_strategy != SaveStrategy::never; }
  bool publishes_checkpoints() const {
    return publishing.publishes_saves() &&
           (publishing.hub_strategy != HubStrategy::every_save || saving.auto_resume_from_checkpoints);
  }
  bool resumes_from_hub() const {
    return publishing.publishes_saves() && saving.auto_resume_from_checkpoints;
  }
  // An adapter stays fp32 over any model.
  DType trained_type() const { return adapter.enabled ? DType::f32 : model.weight_type(); }
  DType state_type() const {
    return sharding.optimizer_state.value_or(sharding.names_8bit_optimizer ? DType::int8 : trained_type());
  }
  // The global batch size. A pack counts as the samples of one micro-batch, and a step takes whole packs.
  int64_t samples_in_step(int ranks) const {
    const int64_t samples = batch.global_batch_size.value_or(
        batch.micro_batch_size * batch.gradient_accumulation_steps.value_or(1) * ranks);
    return data.sample_packing ? round_up(samples, batch.micro_batch_size) : samples;
  }
};

// The value of lr_scheduler that selects this schedule. Checkpoints record it.
std::string_view lr_scheduler_name(ScheduleKind kind);

struct Override {
  std::string key;
  std::string value;
};

enum class RequiredKeys { for_training, base_model, for_merging };

// Throws one InputError that lists all errors.
Config load_config(const Path& path, const std::vector<Override>& overrides,
                   RequiredKeys required = RequiredKeys::for_training);

}  // namespace zrun
