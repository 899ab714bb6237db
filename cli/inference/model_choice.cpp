#include "cli/inference/inference.h"

#include "checkpoint/model_files.h"
#include "checkpoint/output_folder.h"
#include "comm/every_rank.h"

namespace zrun {
namespace {

bool holds_adapter(const Path& folder) { return local_files().exists(folder / adapter_config_name); }

bool holds_model_or_adapter(const Path& folder) {
  return holds_adapter(folder) || local_files().exists(folder / config_name);
}

// Empty if nothing has been trained yet.
Path find_result(const Config& config, const Notify& notify) {
  const OutputFolder output(local_files(), config.saving.output_dir);
  const bool has_model = holds_model_or_adapter(output.path());
  if (has_model && !output.is_model_outdated()) return output.path();
  const std::vector<int64_t> steps =
      local_files().exists(output.path() / ".") ? output.checkpoint_steps() : std::vector<int64_t>();
  if (has_model || !steps.empty()) {
    throw InputError("the run in {} has not finished; use {} with --model {}, or base_model with --base",
                     output.path().string(), steps.empty() ? "the earlier result" : "its newest checkpoint",
                     shell_word(steps.empty() ? output.path() : output.checkpoint(steps.back())));
  }
  if (config.model.reinit_weights) {
    throw InputError(
        "output_dir {} holds no model, and reinit_weights gives random ones; train first, or name "
        "a model with --model",
        output.path().string());
  }
  notify(note("output_dir {} holds no result yet, so this is the model that the run starts from",
              output.path().string()));
  return {};
}

// Empty if the config names the weights already.
Path choose_folder(const Config& config, const ModelChoice& choice, const Notify& notify) {
  if (choice.names_lora_model_dir && (choice.folder || choice.wants_base)) {
    throw InputError("--lora_model_dir and {} both choose the weights; give one of them",
                     choice.folder ? "--model" : "--base");
  }
  if (choice.folder) {
    if (holds_model_or_adapter(*choice.folder)) return *choice.folder;
    throw InputError("--model {} has no {} or {}; name the folder of a model, a checkpoint or an adapter",
                     in_quotes(choice.folder->string()), config_name, adapter_config_name);
  }
  const bool is_named = choice.names_lora_model_dir || (choice.names_base_model && !config.adapter.enabled);
  return choice.wants_base || is_named ? Path() : find_result(config, notify);
}

// A saved adapter says for itself what its rank, scale and modules are.
void use_adapter(const Path& folder, AdapterSection& adapter) {
  adapter.enabled = true;
  adapter.model_dir = folder;
  adapter.rank.reset();
  adapter.alpha.reset();
  adapter.rank_stabilized.reset();
  adapter.modules_to_save.clear();
  adapter.token_rows.clear();
  adapter.targets_linear = false;
  adapter.target_modules.clear();
}

// A new adapter adds zero, and keeps the base as the run loads it.
void use_base(AdapterSection& adapter) {
  if (!std::exchange(adapter.model_dir, std::nullopt)) return;
  adapter.rank = 1;
  adapter.alpha = 1;
  adapter.targets_linear = true;
  adapter.target_modules.clear();
}

std::string describe_choice(const Config& config) {
  const std::string base = config.model.base_model.string();
  if (config.model.reinit_weights) return base + ", with random weights";
  const std::optional<Path>& adapter = config.adapter.model_dir;
  return adapter ? fmt::format("{}, with the adapter in {}", base, adapter->string()) : base;
}

}  // namespace

Config config_for_inference(Config config, const ModelChoice& choice, LaunchedRank& rank) {
  const Notify& notify = rank.feedback().notify;
  const Path folder =
      text_from_first_rank(rank.job(), [&] { return choose_folder(config, choice, notify).string(); });
  if (choice.wants_base) {
    use_base(config.adapter);
  } else {
    config.model.reinit_weights = false;
  }
  if (!folder.empty() && holds_adapter(folder)) {
    use_adapter(folder, config.adapter);
  } else if (!folder.empty()) {
    config.model.base_model = folder;
    config.adapter = {};
  }
  notify("model    " + describe_choice(config));

  // None of these changes a forward pass.
  config.model.gradient_checkpointing = true;
  config.sharding.optimizer_state = DType::int8;
  config.sharding.gradient_dtype = DType::bf16;
  config.sharding.zero_stage = std::max(config.sharding.zero_stage, 2);
  config.saving.save_from_copy = false;
  config.logging.profile = false;
  config.generation.enabled = false;
  return config;
}

}  // namespace zrun
