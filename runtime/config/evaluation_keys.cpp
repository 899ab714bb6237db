#include "runtime/config/evaluation_keys.h"

#include <array>

#include "runtime/config/config_value.h"

namespace zrun {
namespace {
namespace evaluation_table {

using enum ValueType;
using enum OnResume;
using Value = const ConfigValue&;

constexpr int64_t max_count = 1'000'000'000;
constexpr int64_t max_samples = 1000;

EvalStrategy strategy(Value value) {
  using enum EvalStrategy;
  if (value.is_off()) return never;
  return value.choice<EvalStrategy>({{"no", never}, {"steps", steps}, {"epoch", epoch}});
}

void read_metric(Config& config, Value value) {
  if (value.is_off()) return;
  config.evaluation.metric_for_best_model = value.choice<std::string_view>(
      {{"eval_loss", "eval_loss"}, {"loss", "eval_loss"}, {"eval_ppl", "eval_ppl"}, {"ppl", "eval_ppl"}});
}

double share(Value value) {
  if (value.positive() > 1) value.reject("a number above 0, and at most 1");
  return value.positive();
}

// Once evaluations decide the result, so does their interval.
std::string record_with_interval(const Config& config, int64_t value) {
  if (value == 0) return "off";
  const std::optional<EvalStrategy> when = config.evaluation.eval_strategy;
  if (when != EvalStrategy::epoch && config.logging.eval_steps) {
    return fmt::format("{}, eval_steps {}", value, config.logging.eval_steps.value_or(0));
  }
  if (when != EvalStrategy::steps) return fmt::format("{}, each epoch", value);
  return fmt::format("{}, logging_steps {}", value, config.logging.logging_steps.value_or(0));
}

// clang-format off
constexpr auto keys = std::to_array<Key<Config>>({
  // config_file.cpp reads the entries, as it does those of `datasets`.
  {"test_datasets", list, [](Config& /*c*/, Value v) {
     if (!v.is_off() && !v.node().IsSequence()) v.reject("a list of entries such as '- path: validation.jsonl'");
   }, "none", "[Datasets to evaluate on](evaluating.md#validation-data), instead of `val_set_size`", warns},
  {"eval_strategy", text, [](Config& c, Value v) { c.evaluation.eval_strategy = strategy(v); },
   "`epoch`", "Or `steps`, which `eval_steps` implies, or `no`", {allowed, [](const Config& c) { return fmt::to_string(c.evaluates()); }}},
  {"evaluation_strategy", text,
   [](Config& c, Value v) { c.evaluation.eval_strategy = c.evaluation.eval_strategy.value_or(strategy(v)); },
   "", "", allowed},
  {"early_stopping_patience", integer,
   [](Config& c, Value v) { if (!v.is_off()) c.evaluation.early_stopping_patience = v.integer(1, max_count); },
   "none", "[Stop](evaluating.md#the-best-model-and-early-stopping) after this many evaluations without a new best. "
   "Implies the next key",
   {warns, [](const Config& c) { return record_with_interval(c, c.evaluation.early_stopping_patience.value_or(0)); }}},
  {"load_best_model_at_end", flag, [](Config& c, Value v) { c.evaluation.load_best_model_at_end = v.is_on(); },
   "`false`", "Save the best evaluation's weights as the final model",
   {warns, [](const Config& c) { return record_with_interval(c, c.evaluation.load_best_model_at_end ? 1 : 0); }}},
  {"metric_for_best_model", text, read_metric, "`eval_loss`", "Or `eval_ppl`. Setting it keeps the best checkpoint",
   {warns, [](const Config& c) { return c.evaluation.metric_for_best_model; }}},
  {"greater_is_better", flag, [](Config& c, Value v) { c.evaluation.greater_is_better = v.is_on(); },
   "`false`", "The highest metric is the best",
   {warns, [](const Config& c) { return fmt::to_string(c.evaluation.greater_is_better); }}},
  {"generate_samples", flag, [](Config& c, Value v) { c.generation.enabled = v.is_on(); },
   "`false`", "[Show generated text](evaluating.md#samples-during-training) at each evaluation",
   {allowed, [](const Config& c) { return fmt::format("{} {}", c.generation.enabled, c.generation.samples); }}},
  {"num_generation_samples", integer, [](Config& c, Value v) { c.generation.samples = v.integer(0, max_samples); },
   "3", "Validation samples to continue", allowed},
  {"generation_prompt_ratio", number, [](Config& c, Value v) { c.generation.prompt_ratio = v.is_off() ? 0 : share(v); },
   "0.5", "The share of a sample that is the prompt", allowed},
  {"generation_max_new_tokens", integer, [](Config& c, Value v) { c.generation.max_new_tokens = v.integer(1, max_count); },
   "50", "Maximum tokens to generate", allowed},
  {"generation_do_sample", flag, [](Config& c, Value v) { c.generation.do_sample = v.flag(); },
   "`true`", "`false`, or a temperature of 0, means greedy decoding", allowed},
  {"generation_temperature", number, [](Config& c, Value v) { c.generation.temperature = v.non_negative(); },
   "0.7", "", allowed},
  {"generation_top_k", integer, [](Config& c, Value v) { c.generation.top_k = v.integer(0, max_count); },
   "none", "Sample only from the likeliest tokens", allowed},
  {"generation_top_p", number, [](Config& c, Value v) { c.generation.top_p = share(v); }, "", "", allowed},
});
// clang-format on

}  // namespace evaluation_table

// The first key that makes the run's result depend on its evaluations. Empty if there is none.
std::string_view key_that_needs_best(const Config& config) {
  if (config.evaluation.early_stopping_patience) return "early_stopping_patience";
  if (config.evaluation.load_best_model_at_end) return "load_best_model_at_end";
  return config.saving.save_strategy == SaveStrategy::best ? "save_strategy: best" : "";
}

}  // namespace

std::span<const Key<Config>> evaluation_keys() { return evaluation_table::keys; }

std::vector<std::string> find_evaluation_conflicts(const Config& config) {
  std::vector<std::string> errors;
  if (!config.data.test_datasets.empty() && config.data.val_set_size > 0) {
    errors.emplace_back("test_datasets and val_set_size both give the validation data; set val_set_size: 0");
  }
  const std::string_view key = key_that_needs_best(config);
  if (key.empty()) return errors;
  if (!config.evaluates()) {
    errors.push_back(fmt::format("{} needs evaluations; set {}", key,
                                 config.evaluation.eval_strategy == EvalStrategy::never
                                     ? "eval_strategy to steps or epoch"
                                     : "val_set_size or test_datasets"));
  }
  if (config.saving.save_strategy == SaveStrategy::never) {
    errors.push_back(
        fmt::format("{} takes the final model from a checkpoint, and save_strategy: no saves none; set "
                    "save_strategy: best",
                    key));
  }
  return errors;
}

void resolve_evaluation_settings(Config& config) {
  EvaluationSection& evaluation = config.evaluation;
  const auto note_if = [&](bool holds, std::string text) {
    if (holds) config.notices.push_back(std::move(text));
  };
  if (!config.evaluates()) {
    const std::string_view cause = evaluation.eval_strategy == EvalStrategy::never
                                       ? "with eval_strategy: no"
                                       : "without val_set_size or test_datasets";
    const auto note_idle = [&](bool is_set, std::string_view key) {
      note_if(is_set, fmt::format("{} has no effect {}", key, cause));
    };
    note_idle(config.logging.eval_steps.has_value(), "eval_steps");
    note_idle(!std::exchange(evaluation.metric_for_best_model, "").empty(), "metric_for_best_model");
    note_idle(std::exchange(config.generation.enabled, false), "generate_samples");
    return;
  }
  note_if(evaluation.eval_strategy == EvalStrategy::epoch &&
              (config.logging.eval_steps || config.logging.evals_per_epoch),
          "eval_steps and evals_per_epoch have no effect with eval_strategy: epoch");
  if (!evaluation.tracks_best() && !key_that_needs_best(config).empty()) {
    evaluation.metric_for_best_model = "eval_loss";
  }
  note_if(evaluation.tracks_best() && evaluation.greater_is_better,
          fmt::format("with greater_is_better, the best model is the one with the highest {}",
                      evaluation.metric_for_best_model));
}

}  // namespace zrun
