// Describes a run for the experiment trackers, without secrets.

#include "core/json.h"
#include "core/text.h"
#include "runtime/config/config_checks.h"

namespace zrun {
namespace {

Json yaml_as_json(const YAML::Node& node) {
  if (node.IsNull()) return nullptr;
  if (node.IsScalar()) return Json::parse(ConfigValue("", node).scalar_as_json());
  Json members = node.IsMap() ? Json::object() : Json::array();
  for (const auto& member : node) {
    if (node.IsMap()) {
      members[member.first.Scalar()] = yaml_as_json(member.second);
    } else {
      members.push_back(yaml_as_json(member));
    }
  }
  return members;
}

// Only keys that zrun reads are sent, because any other may hold a credential.
std::string tracked_settings(const Config& config, const GivenKeys& given) {
  Json settings = Json::object();
  for (const auto& [name, key] : given) {
    if (find_config_key(name) == nullptr || is_among(name, {"mlflow_tracking_uri", "fsdp_config"})) continue;
    settings[name] = yaml_as_json(key.value.node());
  }
  // A ds_config.json or another key may have set these.
  settings.update({{"bf16", config.model.bf16},
                   {"learning_rate", config.optimizer.learning_rate},
                   {"seed", config.seed},
                   {"zero_stage", config.sharding.zero_stage}});
  return settings.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string command_that_sends_log(const Path& path, const std::vector<Override>& overrides) {
  std::string command = "zrun track " + shell_word(path.string());
  for (const auto& [key, value] : overrides) {
    // The keys of other trackers include their credentials.
    if (key.starts_with("comet_") || key.starts_with("swanlab_")) continue;
    const bool may_hold_secret =
        key == "mlflow_tracking_uri" && value.find_first_of("@?") != std::string::npos;
    command += fmt::format(" --{}={}", key, may_hold_secret ? "URI" : shell_word(value));
  }
  return command;
}

}  // namespace

void describe_for_trackers(Config& config, const GivenKeys& given, const Path& path,
                           const std::vector<Override>& overrides) {
  TrackingSection& tracking = config.tracking;
  if (!tracking.use_wandb && tracking.wandb_project.empty() && !tracking.wandb_name.empty()) {
    config.notices.emplace_back("wandb_name has no effect without wandb_project");
  }
  if (!tracking.use_mlflow && tracking.mlflow_experiment_name.empty() &&
      !tracking.mlflow_tracking_uri.empty()) {
    config.notices.emplace_back("mlflow_tracking_uri has no effect without mlflow_experiment_name");
  }
  if (!tracking.has_tracker()) return;
  tracking.settings = tracked_settings(config, given);
  tracking.send_command = command_that_sends_log(path, overrides);
}

}  // namespace zrun
