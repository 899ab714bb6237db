#include "model/hf_config.h"

#include <fmt/ranges.h>

#include <array>
#include <set>

#include "model/families/family.h"

namespace zrun {
namespace {

constexpr std::array families{&llama_family, &mistral_family, &qwen2_family,
                              &qwen3_family, &olmo2_family,   &nemotron_nas_family};

const Family* family_or_null(const JsonFields& config) {
  const auto* found = std::ranges::find(families, config.text_or("model_type", ""), &Family::model_type);
  return found == families.end() ? nullptr : *found;
}

const Family& find_family(const JsonFields& config) {
  config.required("model_type");
  const Family* family = family_or_null(config);
  if (family == nullptr) {
    std::array<std::string_view, families.size()> names;
    std::ranges::transform(families, names.begin(), &Family::model_type);
    config.refuse_unsupported(
        "model_type",
        fmt::format("zrun trains {} and {}", fmt::join(names.begin(), names.end() - 1, ", "), names.back()));
  }
  if (config.has("architectures") && config.array("architectures") != Json::array({family->architecture}) &&
      !architectures_with_head(config)) {
    config.refuse_unsupported("architectures", fmt::format("zrun trains {}", family->architecture));
  }
  return *family;
}

void require_rope_to_ignore_positions(const JsonFields& config, const JsonFields& rope, int64_t positions,
                                      int64_t sequence_len) {
  const std::string type = rope.text_or(rope_type_key(rope), "default");
  if (type == "default" || type == "linear" || type == "proportional") return;
  const bool needs_only_original =
      type == "llama3" || ((type == "yarn" || type == "longrope") && rope.has("factor"));
  if (needs_only_original && (rope.has(original_positions_key) || config.has(original_positions_key))) return;
  throw InputError(
      "{}: sequence_len {} is beyond the model's {} positions, and raising {} would change its rope of type "
      "{}; set sequence_len to {}{}",
      config.origin(), sequence_len, positions, positions_key, in_quotes(type), positions,
      needs_only_original
          ? fmt::format(R"(, or add "{}": {} to {})", original_positions_key, positions, rope_key(config))
          : "");
}

}  // namespace

DecoderSpec parse_hf_config(const JsonFields& config) {
  const Family& family = find_family(config);
  refuse_named_weights(config);
  return family.parse(config, family.defaults);
}

std::map<std::string, std::string> arithmetic_settings(const DecoderSpec& spec) {
  std::map<std::string, std::string> settings{{"rms_norm_eps", fmt::to_string(spec.final_norm.epsilon)}};
  // A setting that differs between layers lists each of its values once.
  std::set<std::pair<std::string, std::string>> seen;
  const auto record = [&](const std::string& key, const std::string& value) {
    if (seen.emplace(key, value).second) settings[key] += settings[key].empty() ? value : ", " + value;
  };
  std::vector<int64_t> windows(spec.layers.size());
  for (size_t layer = 0; layer < spec.layers.size(); ++layer) {
    for (const BlockSpec& block : spec.layers[layer]) {
      const auto* attention = std::get_if<AttentionSpec>(&block.body);
      if (attention == nullptr) continue;
      windows[layer] = attention->window;
      const auto bands = attention->rope.bands.value_or(RopeSpec::Llama3Bands{});
      record("head_dim", fmt::to_string(attention->head_size));
      record("rope_theta", fmt::to_string(attention->rope.theta));
      record("rope_scaling", fmt::format("{} {} {} {}", attention->rope.factor, bands.low_frequency_factor,
                                         bands.high_frequency_factor, bands.original_length));
    }
  }
  settings["sliding_window"] = fmt::to_string(fmt::join(windows, " "));
  return settings;
}

bool is_known_family(const JsonFields& config) { return family_or_null(config) != nullptr; }

std::optional<Json> architectures_with_head(const JsonFields& config) {
  const Family* family = family_or_null(config);
  if (family == nullptr) return std::nullopt;
  const std::string_view stem = family->architecture.substr(0, family->architecture.find("ForCausalLM"));
  if (config.optional("architectures") != Json::array({fmt::format("{}Model", stem)})) return std::nullopt;
  return Json::array({family->architecture});
}

bool needs_more_positions(const JsonFields& config, int64_t sequence_len, const Notify& notify) {
  const Family* family = family_or_null(config);
  const bool is_known = family != nullptr;
  const std::string_view key = rope_key(config);
  // In a model without rope, the key may be the size of a learned position embedding, which cannot grow.
  if (!is_known && !config.has(key) && !config.has("rope_theta")) return false;
  const int64_t positions = max_positions(config, is_known ? family->defaults.positions : sequence_len);
  if (sequence_len <= positions) return false;
  if (config.has(key)) {
    const JsonFields rope = config.object(key);
    require_rope_to_ignore_positions(config, rope, positions, sequence_len);
    for (const auto& [layer_type, parameters] : config.required(key).items()) {
      if (parameters.is_object()) {
        require_rope_to_ignore_positions(config, rope.object(layer_type), positions, sequence_len);
      }
    }
  }
  notify(note("sequence_len is beyond the model's {} positions, so the saved or merged model gets {}: {}",
              positions, positions_key, sequence_len));
  return true;
}

void refuse_named_weights(const JsonFields& config) {
  if (config.text_or("transformers_weights", "model.safetensors") == "model.safetensors") return;
  config.refuse_unsupported("transformers_weights",
                            "load the model with transformers, and save it with save_pretrained");
}

}  // namespace zrun
