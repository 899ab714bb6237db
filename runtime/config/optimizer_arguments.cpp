// Checks optim_args. transformers passes none of AdamW's hyperparameters on from there, so one that differs
// from its own key would be lost.

#include "core/text.h"
#include "runtime/config/config_checks.h"

namespace zrun {
namespace {

using OptimizerArguments = std::vector<std::pair<std::string, ConfigValue>>;

// Reads a mapping, or the text "name=value,name=value".
OptimizerArguments read_optimizer_arguments(const ConfigValue& value) {
  if (value.is_off() || !value.node().IsScalar()) return value.members();
  OptimizerArguments arguments;
  for (const std::string_view pair : split_names(value.node().Scalar(), ',')) {
    const std::vector<std::string_view> sides = split_names(pair, '=');
    if (sides.size() != 2) value.reject("a mapping, or text such as 'eps=1e-8,fused=true'");
    const std::string name(trim(sides[0]));
    arguments.emplace_back(
        name, ConfigValue("optim_args." + printable_line(name), YAML::Node(std::string(sides[1]))));
  }
  return arguments;
}

void require_agreement(const ConfigValue& argument, std::string_view key, double in_effect) {
  if (argument.non_negative() == in_effect) return;
  throw InputError("{0} is {1}, but AdamW takes it from {2}, which is {3}; set {2}: {1}", argument.key(),
                   argument.non_negative(), key, in_effect);
}

}  // namespace

void require_optimizer_arguments(const ConfigValue& value) { read_optimizer_arguments(value); }

void check_optimizer_arguments(const Config& config, const GivenKeys& given) {
  const GivenKey* const arguments = find_unless_off(given, "optim_args");
  if (arguments == nullptr) return;
  const AdamWSettings& adamw = config.optimizer.adamw;
  for (const auto& [name, value] : read_optimizer_arguments(arguments->value)) {
    if (value.node().IsNull() ||
        is_among(name, {"bf16_stochastic_round", "block_size", "capturable", "foreach", "fused"})) {
      continue;
    }
    if (name == "eps") {
      require_agreement(value, "adam_epsilon", adamw.epsilon);
    } else if (name == "lr") {
      require_agreement(value, "learning_rate", config.optimizer.learning_rate);
    } else if (name == "weight_decay") {
      require_agreement(value, "weight_decay", adamw.weight_decay);
    } else if (name == "beta1") {
      require_agreement(value, "adam_beta1", adamw.beta1);
    } else if (name == "beta2") {
      require_agreement(value, "adam_beta2", adamw.beta2);
    } else if (name == "betas") {
      if (!value.node().IsSequence() || value.node().size() != 2) value.reject("a list of two numbers");
      require_agreement({value.key() + "[0]", value.node()[0]}, "adam_beta1", adamw.beta1);
      require_agreement({value.key() + "[1]", value.node()[1]}, "adam_beta2", adamw.beta2);
    } else if (!is_among(name, {"amsgrad", "maximize"}) || !value.is_off()) {
      throw UnsupportedKey(value.key());
    }
  }
}

}  // namespace zrun
