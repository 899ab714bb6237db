// Llama, and the parts that other families take from it.

#include <array>

#include "compute/operations.h"
#include "model/families/family.h"

namespace zrun {
namespace {

// transformers gives a missing key its default, but takes null to mean "none".
std::optional<int64_t> nullable_integer(const JsonFields& config, std::string_view key, int64_t least,
                                        int64_t most, std::optional<int64_t> when_missing) {
  if (config.has(key)) return config.integer(key, least, most);
  return config.mentions(key) ? std::nullopt : when_missing;
}

void refuse_unsupported_options(const JsonFields& config) {
  if (const std::string activation = config.text_or("hidden_act", "silu");
      activation != "silu" && activation != "swish") {
    config.refuse_unsupported("hidden_act", "zrun supports only 'silu'");
  }
  const std::array<std::pair<std::string_view, Json>, 4> only_values{{{"attention_dropout", 0},
                                                                      {"partial_rotary_factor", 1},
                                                                      {"rope_interleaved", false},
                                                                      {"is_causal", true}}};
  for (const auto& [key, value] : only_values) {
    if (config.has(key) && config.required(key) != value) {
      config.refuse_unsupported(key, fmt::format("zrun supports only {}", value.dump()));
    }
  }
}

// transformers prefers the top-level key, then the rope's own, and then max_position_embeddings.
double original_positions(const JsonFields& config, const JsonFields& rope, int64_t default_positions) {
  if (config.has(original_positions_key)) return config.positive(original_positions_key);
  if (rope.has(original_positions_key)) return rope.positive(original_positions_key);
  return static_cast<double>(max_positions(config, default_positions));
}

RopeSpec parse_rope(const JsonFields& config, int64_t default_positions) {
  RopeSpec rope{.theta = config.positive_or("rope_theta", RopeSpec{}.theta)};
  const std::string_view key = rope_key(config);
  if (!config.has(key)) return rope;

  const JsonFields fields = config.object(key);
  refuse_unsupported_options(fields);
  rope.theta = fields.positive_or("rope_theta", rope.theta);
  const std::string_view type_key = rope_type_key(fields);
  const std::string type = fields.text_or(type_key, "default");
  if (type == "default") return rope;
  if (type != "linear" && type != "llama3") {
    fields.refuse_unsupported(type_key, "zrun supports the rope types 'default', 'linear' and 'llama3'");
  }
  rope.factor = fields.positive("factor");
  if (type == "llama3") {
    rope.bands = {fields.positive("low_freq_factor"), fields.positive("high_freq_factor"),
                  original_positions(config, fields, default_positions)};
  }
  return rope;
}

AttentionSpec parse_attention(const JsonFields& config, const Family::Defaults& defaults,
                              int64_t hidden_size) {
  const int64_t heads = config.integer("num_attention_heads", 1, max_heads);
  const int64_t kv_heads =
      nullable_integer(config, "num_key_value_heads", 1, max_heads, defaults.kv_heads).value_or(heads);
  if (heads % kv_heads != 0) {
    config.reject("num_key_value_heads", fmt::format("a divisor of num_attention_heads ({})", heads));
  }
  const int64_t head_size = nullable_integer(config, "head_dim", 2, max_head_size, defaults.head_size)
                                .value_or(hidden_size / heads);
  if (head_size == 0 || head_size % 2 != 0) {
    throw InputError(
        "{}: the head size is {}, but rope needs a positive even one; change head_dim or hidden_size",
        config.origin(), head_size);
  }
  // The inner types are spelled out here and below. If a later initializer throws, GCC 15 destroys a member
  // that was initialized from bare braces twice.
  return {.query = LinearSpec{"self_attn.q_proj"},
          .key = LinearSpec{"self_attn.k_proj"},
          .value = LinearSpec{"self_attn.v_proj"},
          .output = LinearSpec{"self_attn.o_proj"},
          .heads = heads,
          .kv_heads = kv_heads,
          .head_size = head_size,
          .scale = default_attention_scale(head_size),
          .rope = parse_rope(config, defaults.positions)};
}

DecoderSpec parse_llama(const JsonFields& config, const Family::Defaults& defaults) {
  const LlamaParts parts(config, defaults);
  return parts.decoder([&](size_t /*index*/) -> LayerSpec {
    return {parts.attention_block(parts.attention(config.flag_or("attention_bias", false))),
            parts.mlp_block(parts.mlp(config.flag_or("mlp_bias", false)))};
  });
}

}  // namespace

const Family llama_family{.model_type = "llama", .architecture = "LlamaForCausalLM", .parse = parse_llama};

LlamaParts::LlamaParts(const JsonFields& config, const Family::Defaults& defaults) : config_(config) {
  refuse_unsupported_options(config);
  const int64_t vocabulary = config.integer("vocab_size", 1, max_size);
  spec_ = {.vocabulary = vocabulary,
           .hidden_size = config.integer("hidden_size", 1, max_size),
           .embedding_name = "model.embed_tokens",
           .layers_name = "model.layers",
           .layers = std::vector<LayerSpec>(config.integer("num_hidden_layers", 1, max_layers)),
           .final_norm = NormSpec{"model.norm", static_cast<float>(config.positive_or(
                                                    "rms_norm_eps", defaults.norm_epsilon))},
           .head_name = "lm_head",
           .tied_embedding = config.flag_or("tie_word_embeddings", false),
           .initial_deviation = static_cast<float>(config.positive_or("initializer_range", 0.02))};
  attention_ = parse_attention(config, defaults, spec_.hidden_size);
  // As in PyTorch, a negative index counts from the end.
  if (const auto padding =
          nullable_integer(config, "pad_token_id", -vocabulary, vocabulary - 1, defaults.padding_token)) {
    spec_.padding_token = (*padding + vocabulary) % vocabulary;
  }
}

AttentionSpec LlamaParts::attention(bool bias, int64_t window) const {
  AttentionSpec attention = attention_;
  attention.query.bias = attention.key.bias = attention.value.bias = attention.output.bias = bias;
  attention.window = window;
  return attention;
}

GatedMlpSpec LlamaParts::mlp(bool bias, std::optional<int64_t> intermediate_size) const {
  return {LinearSpec{"mlp.gate_proj", bias}, LinearSpec{"mlp.up_proj", bias},
          LinearSpec{"mlp.down_proj", bias},
          intermediate_size ? *intermediate_size : config_.integer("intermediate_size", 1, max_size)};
}

int64_t LlamaParts::window(size_t layer, int64_t full_layers) const {
  constexpr int64_t default_window = 4096;
  const int64_t size = nullable_integer(config_, "sliding_window", 1, gibi - 1, default_window).value_or(0);
  if (!config_.has("layer_types")) return std::cmp_less(layer, full_layers) ? 0 : size;
  const Json& types = config_.array("layer_types");
  if (types.size() != layer_count()) config_.reject("layer_types", "one entry for each layer");
  if (types[layer] != "sliding_attention" && types[layer] != "full_attention") {
    config_.refuse_unsupported("layer_types", "zrun supports 'full_attention' and 'sliding_attention'");
  }
  return types[layer] == "sliding_attention" ? size : 0;
}

int64_t LlamaParts::qwen_window(size_t layer) const {
  constexpr int64_t default_full_layers = 28;
  if (!config_.flag_or("use_sliding_window", false)) return 0;
  if (config_.has("layer_types")) return window(layer, 0);
  return window(
      layer,
      nullable_integer(config_, "max_window_layers", 0, max_size - 1, default_full_layers).value_or(0));
}

DecoderSpec LlamaParts::decoder(const std::function<LayerSpec(size_t index)>& make_layer) const {
  DecoderSpec spec = spec_;
  for (size_t index = 0; index < layer_count(); ++index) spec.layers[index] = make_layer(index);
  return spec;
}

}  // namespace zrun
