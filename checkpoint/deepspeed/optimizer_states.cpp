#include "checkpoint/deepspeed/state_files.h"

#include <cmath>

#include "checkpoint/deepspeed/step_folder.h"

namespace zrun::deepspeed {
namespace {

using Kind = PickleValue::Kind;

// Optimizers keep a handful of values in a dict. The bound keeps the search of many such dicts linear.
constexpr size_t max_keys = 128;
constexpr int64_t max_groups = 100'000;

[[noreturn]] void refuse_optimizer(const TorchReader& file) {
  refuse_kind(file.path(), "holds the state of another optimizer than Adam or AdamW");
}

int read_stage(const TorchReader& file, const PickleValue& zero) {
  const PickleValue& stage = zero["zero_stage"];
  // Stage 1 with bf16 weights and fp32 gradients has an optimizer class of its own, which saves no stage.
  if (stage.is_none() && !zero["single_partition_of_fp32_groups"].is_none()) return 1;
  const int64_t number = (stage.kind == Kind::call ? stage.arguments->at(0) : stage).integer;
  if (number < 1 || number > 3) file.reject_value("zero_stage");
  return static_cast<int>(number);
}

int read_ranks(const TorchReader& file, const PickleValue& counts) {
  const int64_t ranks = (counts.kind == Kind::sequence ? counts.at(0) : counts).integer;
  if (ranks < 1 || ranks > max_ranks) file.reject_value("partition_count");
  if (std::ranges::any_of(counts.items, [&](const PickleValue* count) { return count->integer != ranks; })) {
    refuse_kind(file.path(), "is from a run with expert parallelism");
  }
  return static_cast<int>(ranks);
}

double read_setting(const TorchReader& file, const PickleValue& value, std::string_view name) {
  const std::optional<double> number = file.number(value);
  if (!number || !std::isfinite(*number) || *number < 0) file.reject_value(name);
  return *number;
}

void read_settings(const TorchReader& file, const PickleValue& groups, OptimizerFacts& facts) {
  if (groups.size() == 0 || groups.size() > max_groups) file.reject_value("param_groups");
  for (const PickleValue* group : groups.items) {
    if (group->entries().size() > max_keys || (*group)["betas"].size() != 2 || (*group)["eps"].is_none() ||
        (*group)["amsgrad"].integer != 0) {
      refuse_optimizer(file);
    }
    facts.weight_decay =
        std::max(facts.weight_decay, read_setting(file, (*group)["weight_decay"], "weight_decay"));
  }
  const PickleValue& first = groups.at(0);
  facts.learning_rate = read_setting(file, first["lr"], "lr");
  facts.beta1 = read_setting(file, first["betas"].at(0), "betas");
  facts.beta2 = read_setting(file, first["betas"].at(1), "betas");
  facts.epsilon = read_setting(file, first["eps"], "eps");
}

FlatTensor read_flat(const TorchReader& file, const PickleValue& value, std::string_view what) {
  const std::optional<TorchTensor> tensor = file.tensor(value);
  if (!tensor) file.reject_value(what);
  return {tensor->values, tensor->elements};
}

// Apex's FusedAdam counts its steps in the parameter group instead.
int64_t read_updates(const TorchReader& file, const PickleValue& state, const PickleValue& first_group) {
  const double step =
      read_setting(file, (state["step"].is_none() ? first_group : state)["step"], "Adam's step");
  if (step > 0x1p53) file.reject_value("Adam's step");
  return static_cast<int64_t>(step);
}

}  // namespace

OptimizerStates read_optimizer_states(const TorchReader& file) {
  const PickleValue& zero = file.root()["optimizer_state_dict"];
  if (zero.is_none()) file.reject_value("optimizer_state_dict");
  OptimizerStates states{.facts = {read_stage(file, zero), read_ranks(file, zero["partition_count"])}};
  const bool by_tensor = states.facts.stage == 3;

  const PickleValue& adam = zero[by_tensor ? "optimizer_state_dict" : "base_optimizer_state"];
  if (adam.kind == Kind::sequence) {
    throw InputError("{} was saved with elastic_checkpoint; load it in DeepSpeed and save it with that off",
                     printable_line(file.path().string()));
  }
  const PickleValue& parameter_groups = adam["param_groups"];
  read_settings(file, parameter_groups, states.facts);

  const std::string_view weights_key = by_tensor ? "fp32_flat_groups" : "single_partition_of_fp32_groups";
  const PickleValue& weights = zero[weights_key];
  if (weights.size() == 0 || weights.size() > max_groups) file.reject_value(weights_key);
  for (const PickleValue* flat : weights.items) {
    states.groups.push_back({read_flat(file, *flat, weights_key)});
  }

  for (const auto& [key, state] : adam["state"].entries()) {
    const int64_t index = file.count(key, "a key of Adam's state");
    if (index >= weights.size() || states.groups[index].size() > 1) {
      file.reject_value("a key of Adam's state");
    }
    if (state.entries().empty()) continue;
    if (state.entries().size() > max_keys || state["exp_avg"].is_none() || state["exp_avg_sq"].is_none()) {
      refuse_optimizer(file);
    }
    states.groups[index].push_back(read_flat(file, state["exp_avg"], "exp_avg"));
    states.groups[index].push_back(read_flat(file, state["exp_avg_sq"], "exp_avg_sq"));
    states.facts.updates = std::max(states.facts.updates, read_updates(file, state, parameter_groups.at(0)));
  }
  return states;
}

}  // namespace zrun::deepspeed
