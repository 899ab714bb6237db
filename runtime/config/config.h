#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "data/packing.h"
#include "data/source.h"
#include "sharding/optimizer.h"
#include "sharding/schedule.h"

namespace zrun {

constexpr int64_t max_micro_batch_tokens = int64_t{1} << 24;

enum class SaveStrategy { never, steps, epoch };
enum class HubStrategy { end, every_save, checkpoint, all_checkpoints };

// The keys chat_template and chat_template_jinja, at the top or in a dataset.
struct TemplateChoice {
  std::string name;  // Empty if it is not given.
  std::optional<TemplateText> jinja;

  // Nothing for the tokenizer's.
  std::optional<TemplateText> text() const;
};

struct LoraKeys {
  std::optional<int64_t> rank;
  std::optional<double> alpha;
  std::optional<double> dropout;
  std::optional<double> plus_ratio;
  std::optional<bool> rank_stabilized;
  bool targets_linear = false;
  std::vector<std::string> target_modules;
  std::optional<Path> model_dir;
};

// A train.cfg. docs/configuration.md says what each key means.
struct Config {
  Path base_model;
  bool reinit_weights = false;
  bool bf16 = true;
  bool gradient_checkpointing = false;
  bool activation_offloading = false;

  bool trains_lora = false;
  LoraKeys lora;
  bool allow_other_base = false;

  std::vector<DatasetSource> datasets;  // With the next four keys applied to them.
  TemplateChoice chat_template;
  std::string chat_template_kwargs = "{}";
  std::vector<std::string> eot_tokens;
  bool train_on_inputs = false;
  std::map<std::string, std::string> special_tokens;
  bool sample_packing = false;
  PackingOptions packing;
  Path dataset_prepared_path = "last_run_prepared";
  int64_t sequence_len = 512;
  std::optional<ExcessLength> excess_length_strategy;  // By default long rows are dropped, unless most are.
  bool shuffle_merged_datasets = true;
  double val_set_size = 0;
  uint64_t seed = 42;

  int64_t micro_batch_size = 1;
  bool chooses_micro_batch_size = false;
  std::optional<int64_t> gradient_accumulation_steps;
  std::optional<int64_t> global_batch_size;
  double num_epochs = 1;
  std::optional<int64_t> max_steps;

  double learning_rate = 0;
  ScheduleKind lr_scheduler = ScheduleKind::cosine;
  std::optional<int64_t> warmup_steps;
  std::optional<double> warmup_ratio;
  std::optional<DeepSpeedSchedule> deepspeed_schedule;
  AdamWSettings adamw;
  std::optional<double> loss_watchdog_threshold;
  int64_t loss_watchdog_patience = 3;

  std::optional<Path> deepspeed;  // Its settings are already in the other members.
  int zero_stage = 2;
  std::optional<DType> optimizer_state;
  bool names_8bit_optimizer = false;
  DType gradient_dtype = DType::f32;
  bool offload_optimizer = false;
  std::optional<int64_t> memory;
  Reduction reduction = Reduction::ordered;
  std::optional<DeviceKind> device;  // Absent for "auto".
  std::optional<int> threads;
  bool tf32 = false;
  std::chrono::seconds ddp_timeout{1800};
  std::optional<std::chrono::milliseconds> peer_timeout;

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
  // Each is a number of steps, or below 1 a share of the run.
  std::optional<double> save_steps;
  std::optional<double> eval_steps;
  std::optional<double> logging_steps;
  std::optional<int64_t> saves_per_epoch;  // These two are already in the steps.
  std::optional<int64_t> evals_per_epoch;
  bool use_tensorboard = false;
  bool profile = false;

  std::string hub_model_id;  // Empty for none.
  std::optional<bool> hub_private_repo;
  std::optional<HubStrategy> hub_strategy;
  bool hub_overwrite = false;
  std::optional<int64_t> hub_total_limit;
  std::optional<int64_t> hub_storage_limit;

  bool keeps_rolling_checkpoint() const {
    return max_unsaved_minutes > 0 && save_strategy != SaveStrategy::never && !save_only_model;
  }
  bool publishes_saves() const { return !hub_model_id.empty() && hub_strategy != HubStrategy::end; }
  // With each save, as transformers does.
  bool publishes_unfinished_models() const { return publishes_saves() && hub_strategy.has_value(); }
  bool publishes_checkpoints() const {
    return publishes_saves() && (hub_strategy != HubStrategy::every_save || auto_resume_from_checkpoints);
  }
  bool resumes_from_hub() const { return publishes_saves() && auto_resume_from_checkpoints; }

  std::vector<std::string> notices;

  DType weight_type() const { return bf16 ? DType::bf16 : DType::f32; }
  std::string end_token() const {
    return special_tokens.contains("eos_token") ? special_tokens.at("eos_token") : "";
  }
  // An adapter stays fp32 over any model.
  DType trained_type() const { return trains_lora ? DType::f32 : weight_type(); }
  DType state_type() const {
    return optimizer_state.value_or(names_8bit_optimizer ? DType::int8 : trained_type());
  }
  // A pack counts as the rows of one micro-batch, and a step takes whole packs.
  int64_t rows_in_step(int ranks) const {
    const int64_t rows =
        global_batch_size.value_or(micro_batch_size * gradient_accumulation_steps.value_or(1) * ranks);
    return sample_packing ? round_up(rows, micro_batch_size) : rows;
  }
};

// As the key lr_scheduler spells it. Checkpoints record this.
std::string_view lr_scheduler_name(ScheduleKind kind);

struct Override {
  std::string key;
  std::string value;
};

enum class RequiredKeys { for_training, base_model, for_merging };

// Throws one InputError that lists every fault.
Config load_config(const Path& path, const std::vector<Override>& overrides,
                   RequiredKeys required = RequiredKeys::for_training);

}  // namespace zrun
