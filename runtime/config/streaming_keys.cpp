#include "runtime/config/streaming_keys.h"

namespace zrun {

std::vector<std::pair<YAML::Node, int>> pretraining_entries(const ConfigValue& value) {
  std::vector<std::pair<YAML::Node, int>> entries;
  const auto add = [&](const YAML::Node& given) {
    YAML::Node entry(YAML::NodeType::Map);
    if (given.IsMap()) {
      for (const auto& member : given) entry.force_insert(member.first, member.second);
    } else {
      entry["path"] = ConfigValue("each entry of " + value.key(), given).text();
    }
    if (!std::as_const(entry)["type"]) entry["type"] = "pretrain";
    entries.emplace_back(entry, given.Mark().line + 1);
  };
  if (value.node().IsScalar()) add(value.node());
  for (const YAML::Node& given : value.node()) add(given);
  return entries;
}

void check_streaming_keys(const Config& config, const GivenKeys& given, std::vector<std::string>& errors) {
  if (!config.data.streaming) return;
  const auto is_given = [&](const char* key, bool is_on) {
    const auto found = given.find(key);
    return found != given.end() && found->second.value.is_off() != is_on;
  };
  const auto refuse_if = [&](bool holds, const char* text) {
    if (holds) errors.emplace_back(text);
  };
  const bool pretrains = is_given("pretraining_dataset", true);
  refuse_if(pretrains && is_given("datasets", true),
            "set datasets or pretraining_dataset, not both; to stream all of them, list them under datasets, "
            "and set streaming: true");
  refuse_if(!config.batch.max_steps, "streamed data needs max_steps, because its length is not known");
  refuse_if(config.data.val_set_size > 0,
            "val_set_size cannot hold out a part of streamed data; name validation data in test_datasets "
            "instead");
  refuse_if(pretrains && config.data.sample_packing && is_given("pretrain_multipack_attn", false),
            "pretrain_multipack_attn: false is not supported, because attention never crosses packed "
            "samples; set it to true, or join the documents in the data");
}

}  // namespace zrun
