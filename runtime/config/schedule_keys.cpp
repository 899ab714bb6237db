// Reads the keys that shape a learning-rate schedule, and describes the shape for a resume.

#include <fmt/ranges.h>

#include "core/text.h"
#include "runtime/config/config_checks.h"

namespace zrun {
namespace {

constexpr int64_t max_phase_steps = 1'000'000'000'000;

Ramp read_ramp(const ConfigValue& value) {
  return value.choice<Ramp>(
      {{"linear", Ramp::linear}, {"cosine", Ramp::cosine}, {"1-sqrt", Ramp::one_minus_sqrt}});
}

std::string_view ramp_name(Ramp ramp) {
  if (ramp == Ramp::linear) return "linear";
  return ramp == Ramp::cosine ? "cosine" : "1-sqrt";
}

// The members of lr_scheduler_kwargs that the scheduler takes in transformers.
std::string_view scheduler_arguments(const OptimizerSection& optimizer) {
  if (optimizer.deepspeed_schedule) return "";
  switch (optimizer.lr_scheduler) {
    case ScheduleKind::cosine: return "num_cycles";
    case ScheduleKind::cosine_with_min_lr: return "min_lr min_lr_rate num_cycles";
    case ScheduleKind::warmup_stable_decay:
      return "num_decay_steps num_stable_steps warmup_type decay_type min_lr_ratio num_cycles";
    default: return "";
  }
}

std::string describe_scheduler(const OptimizerSection& optimizer) {
  return optimizer.deepspeed_schedule
             ? "the scheduler of the ds_config.json"
             : fmt::format("lr_scheduler: {}", lr_scheduler_name(optimizer.lr_scheduler));
}

// Returns the names of the members that are set.
std::set<std::string> read_scheduler_arguments(const ConfigValue& mapping, OptimizerSection& optimizer) {
  const std::vector<std::string_view> known = split_names(scheduler_arguments(optimizer));
  ScheduleShape& shape = optimizer.schedule_shape;
  std::set<std::string> names;
  for (const auto& [name, value] : mapping.members()) {
    if (value.node().IsNull()) continue;
    if (!is_among(name, known)) {
      throw InputError(
          "{} does not apply to {}, which takes {}; docs/configuration.md lists each scheduler's arguments",
          value.key(), describe_scheduler(optimizer),
          known.empty() ? "no arguments" : fmt::to_string(fmt::join(known, ", ")));
    }
    if (!names.insert(name).second) throw InputError("{} is set twice; keep one", value.key());
    if (name == "num_cycles") shape.cycles = value.non_negative();
    if (name == "num_decay_steps") shape.decay_steps = value.integer(0, max_phase_steps);
    if (name == "num_stable_steps") shape.stable_steps = value.integer(0, max_phase_steps);
    if (name == "warmup_type") shape.warmup = read_ramp(value);
    if (name == "decay_type") shape.decay = read_ramp(value);
    if (name == "min_lr_ratio" || name == "min_lr_rate") shape.min_ratio = value.ratio();
    if (name == "min_lr" && value.non_negative() > 0) {
      if (value.non_negative() > optimizer.learning_rate) value.reject("at most learning_rate");
      shape.min_ratio = value.non_negative() / optimizer.learning_rate;
    }
  }
  return names;
}

// As in axolotl, these shape only the cosine schedule, and the second needs the first.
void read_cosine_ratios(Config& config, const GivenKeys& given) {
  OptimizerSection& optimizer = config.optimizer;
  const GivenKey* const minimum = find_unless_off(given, "cosine_min_lr_ratio");
  const GivenKey* const share = find_unless_off(given, "cosine_constant_lr_ratio");
  if (minimum == nullptr) {
    if (share == nullptr) return;
    config.notices.emplace_back("cosine_constant_lr_ratio has no effect without cosine_min_lr_ratio");
  } else if (optimizer.deepspeed_schedule || optimizer.lr_scheduler != ScheduleKind::cosine) {
    config.notices.push_back(
        fmt::format("cosine_min_lr_ratio has no effect with {}", describe_scheduler(optimizer)));
  } else if (optimizer.schedule_shape.cycles != ScheduleShape{}.cycles) {
    throw InputError(
        "axolotl ignores num_cycles beside cosine_min_lr_ratio; for both, use lr_scheduler: "
        "cosine_with_min_lr with lr_scheduler_kwargs.min_lr_rate instead");
  } else {
    optimizer.schedule_shape.min_ratio = minimum->value.ratio();
    if (share != nullptr) optimizer.schedule_shape.cosine_share = share->value.ratio();
  }
}

}  // namespace

void apply_schedule_keys(Config& config, const GivenKeys& given) {
  OptimizerSection& optimizer = config.optimizer;
  const GivenKey* const arguments = find_unless_off(given, "lr_scheduler_kwargs");
  std::set<std::string> names;
  if (arguments != nullptr) names = read_scheduler_arguments(arguments->value, optimizer);
  if (optimizer.lr_scheduler == ScheduleKind::warmup_stable_decay && !names.contains("num_decay_steps")) {
    throw InputError("lr_scheduler: warmup_stable_decay needs num_decay_steps in lr_scheduler_kwargs");
  }
  if (optimizer.lr_scheduler == ScheduleKind::cosine_with_min_lr &&
      names.contains("min_lr") == names.contains("min_lr_rate")) {
    throw InputError(
        "lr_scheduler: cosine_with_min_lr needs either min_lr or min_lr_rate in lr_scheduler_kwargs");
  }
  read_cosine_ratios(config, given);
}

// Defaults are left out, so that a plain schedule has the text that all earlier checkpoints hold.
std::string record_schedule(const Config& config) {
  const ScheduleKind kind = config.optimizer.lr_scheduler;
  if (config.optimizer.deepspeed_schedule) return std::string(deepspeed_schedule_name(kind));
  const ScheduleShape& shape = config.optimizer.schedule_shape;
  const ScheduleShape defaults;
  std::string text(lr_scheduler_name(kind));
  if (shape.min_ratio > 0) text += fmt::format(" to {}", shape.min_ratio);
  if (shape.cosine_share) text += fmt::format(" at {}", *shape.cosine_share);
  if (shape.cycles != defaults.cycles) text += fmt::format(" cycles {}", shape.cycles);
  if (shape.warmup != defaults.warmup) text += fmt::format(" up {}", ramp_name(shape.warmup));
  if (shape.stable_steps) text += fmt::format(" stable {}", *shape.stable_steps);
  if (shape.decay != defaults.decay) text += fmt::format(" down {}", ramp_name(shape.decay));
  if (shape.decay_steps > 0) text += fmt::format(" decay {}", shape.decay_steps);
  return text;
}

}  // namespace zrun
