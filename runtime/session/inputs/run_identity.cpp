#include "runtime/session/inputs/run_identity.h"

#include <fmt/ranges.h>

#include "core/hash.h"
#include "core/text.h"

namespace zrun {

Settings adapter_settings(const DecoderSpec& spec, const WeightSource& source) {
  if (!spec.lora || !source.base) return {};
  return {
      {"base_model's weights", std::string(trim(sampled_base_record(*source.base)))},
      {std::string(base_weights_setting), source.base_digest},
      {"lora_alpha", fmt::to_string(spec.lora->scale * static_cast<double>(spec.lora->rank))},
      {"the trained tokens",
       spec.lora->token_rows.empty() ? "none" : to_hex(sha256(fmt::format("{}", spec.lora->token_rows)))}};
}

void record_settings(const Settings& settings, proto::RunFacts& facts) {
  for (const auto& [name, value] : settings) {
    proto::Setting& setting = *facts.add_settings();
    setting.set_name(name);
    setting.set_value(value);
  }
}

std::vector<std::string> changed_names(const Settings& now, const proto::RunFacts& saved) {
  std::vector<std::string> names;
  for (const proto::Setting& setting : saved.settings()) {
    const auto match = now.find(setting.name());
    if (match != now.end() && match->second != setting.value()) names.push_back(match->first);
  }
  return names;
}

// A digest would tell the reader nothing, so long values are left out.
std::string describe_changes(const std::vector<std::string>& names, const Settings& now,
                             const proto::Manifest& saved) {
  constexpr size_t longest_value = 32;
  const auto shown = [](std::string_view value) { return value.empty() ? "none" : printable_line(value); };
  std::vector<std::string> changes;
  for (const std::string& name : names) {
    const std::string_view then = setting_of(saved, name);
    const bool is_digest = std::max(then.size(), now.at(name).size()) > longest_value;
    std::string change = name.starts_with("base_model") ? "base_model's weights" : printable_line(name);
    if (!is_digest) change += fmt::format(" ({} then, {} now)", shown(then), shown(now.at(name)));
    if (std::ranges::count(changes, change) == 0) changes.push_back(std::move(change));
  }
  constexpr size_t most_named = 8;
  if (changes.size() <= most_named) return fmt::to_string(fmt::join(changes, ", "));
  return fmt::format("{} and {} more", fmt::join(std::span(changes).first(most_named), ", "),
                     changes.size() - most_named);
}

void require_same_meaning(const ModelIdentity& identity, const SavedState& checkpoint) {
  const proto::Manifest& saved = checkpoint.manifest();
  const Settings& now = identity.adapter;
  if (const auto changed = changed_names(identity.model, saved.run()); !changed.empty()) {
    throw InputError(
        "the checkpoint is of another model than base_model: they differ in {}; set base_model to the one "
        "that it was trained from",
        fmt::join(changed, ", "));
  }
  if (const auto changed = changed_names(now, saved.run()); !changed.empty()) {
    throw InputError(
        "the adapter in {} would mean something else in this run, which differs in {}; set base_model, "
        "lora_alpha, peft_use_rslora and the trained tokens as they were, or train a new adapter in another "
        "output_dir",
        checkpoint.folder().string(), describe_changes(changed, now, saved));
  }
}

std::string make_run_id(std::string_view facts) { return to_hex(sha256(facts)).substr(0, 16); }

// A checkpoint of an earlier release or of DeepSpeed has no id, so what is known of its tensors stands for
// one.
std::string run_id_of(const proto::Manifest& saved) {
  if (!saved.run().run_id().empty()) return saved.run().run_id();
  std::string facts = saved.run().SerializeAsString() + saved.progress().SerializeAsString();
  for (const proto::FileRecord& file : saved.files()) {
    if (file.name().ends_with(".safetensors")) facts += sha256(file.SerializeAsString());
  }
  return make_run_id(facts);
}

}  // namespace zrun
