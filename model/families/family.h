#pragma once

#include <functional>

#include "core/json.h"
#include "model/spec.h"

namespace zrun {

// One `model_type` of transformers. Each has a file in this folder, and an entry in model/hf_config.cpp.
struct Family {
  // The values that the family's config class in transformers gives to missing keys.
  struct Defaults {
    double norm_epsilon = 1e-6;
    int64_t positions = 2048;
    std::optional<int64_t> kv_heads;
    std::optional<int64_t> head_size;
    std::optional<int64_t> padding_token;
  };

  std::string_view model_type;
  std::string_view architecture;
  Defaults defaults;
  // Must honour or refuse every key that changes the model's arithmetic in transformers.
  DecoderSpec (*parse)(const JsonFields& config, const Defaults& defaults);
};

extern const Family llama_family, mistral_family, nemotron_nas_family, olmo2_family, qwen2_family,
    qwen3_family;

constexpr int64_t max_size = int64_t{1} << 24;
constexpr int64_t max_heads = 4096;
constexpr int64_t max_head_size = 4096;
constexpr int64_t max_layers = 4096;

constexpr std::string_view positions_key = "max_position_embeddings";
constexpr std::string_view original_positions_key = "original_max_position_embeddings";

inline int64_t max_positions(const JsonFields& config, int64_t fallback) {
  return config.integer_or(positions_key, 1, gibi * kibi, fallback);
}

// transformers 4 and 5 spell these two keys differently.
inline std::string_view rope_key(const JsonFields& config) {
  return config.optional("rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
}
inline std::string_view rope_type_key(const JsonFields& rope) {
  return rope.has("rope_type") ? "rope_type" : "type";
}

// Reads the config keys that most families share with Llama, into parts with Llama's module names. A family
// changes what differs in those parts. The constructor refuses the options that zrun lacks.
class LlamaParts {
 public:
  LlamaParts(const JsonFields& config, const Family::Defaults& defaults);

  int64_t hidden_size() const { return spec_.hidden_size; }
  size_t layer_count() const { return spec_.layers.size(); }

  NormSpec norm(std::string name) const { return {std::move(name), spec_.final_norm.epsilon}; }
  AttentionSpec attention(bool bias, int64_t window = 0) const;
  // Reads intermediate_size, unless it is given.
  GatedMlpSpec mlp(bool bias, std::optional<int64_t> intermediate_size = {}) const;
  BlockSpec attention_block(BodySpec body) const { return {norm("input_layernorm"), std::move(body)}; }
  BlockSpec mlp_block(BodySpec body) const { return {norm("post_attention_layernorm"), std::move(body)}; }

  // The layer's sliding window, or 0. Without layer_types, the first `full_layers` layers have none.
  int64_t window(size_t layer, int64_t full_layers) const;
  // The same under Qwen's use_sliding_window and max_window_layers.
  int64_t qwen_window(size_t layer) const;

  DecoderSpec decoder(const std::function<LayerSpec(size_t index)>& make_layer) const;

 private:
  const JsonFields& config_;
  DecoderSpec spec_;
  AttentionSpec attention_;
};

}  // namespace zrun
