#include "model/hf_config.h"

#include <array>

namespace zrun {
namespace {

constexpr int64_t max_size = int64_t{1} << 24;
constexpr int64_t max_heads = 4096;
constexpr int64_t max_layers = 4096;

enum class Biases { none, qkv, attention_option, attention_and_mlp_options };
enum class Windows { none, every_layer, some_layers };

// The defaults are those of each family's config class in transformers.
struct Family {
  std::string_view model_type;
  std::string_view architecture;
  Biases biases = Biases::none;
  Windows windows = Windows::none;
  QueryKeyNorm query_key_norm = QueryKeyNorm::none;
  NormPlacement norm_placement = NormPlacement::before_sublayers;
  double default_norm_epsilon = 1e-6;
  int64_t default_positions = 2048;
  std::optional<int64_t> default_kv_heads;
  std::optional<int64_t> default_head_size;
  std::optional<int64_t> default_padding_token;
  bool has_block_configs = false;
};

constexpr std::array families{Family{.model_type = "llama",
                                     .architecture = "LlamaForCausalLM",
                                     .biases = Biases::attention_and_mlp_options},
                              Family{.model_type = "mistral",
                                     .architecture = "MistralForCausalLM",
                                     .windows = Windows::every_layer,
                                     .default_positions = 131072,
                                     .default_kv_heads = 8},
                              Family{.model_type = "qwen2",
                                     .architecture = "Qwen2ForCausalLM",
                                     .biases = Biases::qkv,
                                     .windows = Windows::some_layers,
                                     .default_positions = 32768,
                                     .default_kv_heads = 32},
                              Family{.model_type = "qwen3",
                                     .architecture = "Qwen3ForCausalLM",
                                     .biases = Biases::attention_option,
                                     .windows = Windows::some_layers,
                                     .query_key_norm = QueryKeyNorm::each_head,
                                     .default_positions = 32768,
                                     .default_kv_heads = 32,
                                     .default_head_size = 128},
                              Family{.model_type = "olmo2",
                                     .architecture = "Olmo2ForCausalLM",
                                     .biases = Biases::attention_option,
                                     .query_key_norm = QueryKeyNorm::all_heads,
                                     .norm_placement = NormPlacement::after_sublayers,
                                     .default_norm_epsilon = 1e-5,
                                     .default_padding_token = 1},
                              Family{.model_type = "nemotron-nas",
                                     .architecture = "DeciLMForCausalLM",
                                     .biases = Biases::attention_and_mlp_options,
                                     .has_block_configs = true}};

// transformers gives a missing key its default, but takes null to mean "none".
std::optional<int64_t> nullable_integer(const JsonFields& config, std::string_view key, Range allowed,
                                        std::optional<int64_t> when_missing) {
  if (config.has(key)) return config.integer(key, allowed.begin, allowed.end - 1);
  return config.mentions(key) ? std::nullopt : when_missing;
}

const Family* family_or_null(const JsonFields& config) {
  const auto* family = std::ranges::find(families, config.text_or("model_type", ""), &Family::model_type);
  return family == families.end() ? nullptr : family;
}

const Family& find_family(const JsonFields& config) {
  config.required("model_type");
  const Family* family = family_or_null(config);
  if (family == nullptr) {
    config.refuse_unsupported("model_type",
                              "zrun trains llama, mistral, qwen2, qwen3, olmo2 and nemotron-nas");
  }
  if (config.has("architectures") && config.array("architectures") != Json::array({family->architecture}) &&
      !architectures_with_head(config)) {
    config.refuse_unsupported("architectures", fmt::format("zrun trains {}", family->architecture));
  }
  return *family;
}

void refuse_unsupported_options(const JsonFields& config) {
  if (const std::string activation = config.text_or("hidden_act", "silu");
      activation != "silu" && activation != "swish") {
    config.refuse_unsupported("hidden_act", "zrun has 'silu' only");
  }
  if (config.has("quantization_config")) {
    config.refuse_unsupported("quantization_config", "start from the model's unquantized weights");
  }
  const std::array<std::pair<std::string_view, Json>, 4> only_values{{{"attention_dropout", 0},
                                                                      {"partial_rotary_factor", 1},
                                                                      {"rope_interleaved", false},
                                                                      {"is_causal", true}}};
  for (const auto& [key, value] : only_values) {
    if (config.has(key) && config.required(key) != value) {
      config.refuse_unsupported(key, fmt::format("zrun trains with {} only", value.dump()));
    }
  }
}

constexpr std::string_view positions_key = "max_position_embeddings";
constexpr std::string_view original_positions_key = "original_max_position_embeddings";

std::string_view rope_key(const JsonFields& config) {
  return config.optional("rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
}

std::string_view rope_type_key(const JsonFields& rope) {
  return rope.has("rope_type") ? "rope_type" : "type";
}

int64_t positions_of(const JsonFields& config, int64_t fallback) {
  return config.integer_or(positions_key, 1, gibi * kibi, fallback);
}

// transformers prefers the key at the top of the config, and without either takes the model's positions.
double original_positions(const JsonFields& config, const JsonFields& rope, const Family& family) {
  if (config.has(original_positions_key)) return config.positive(original_positions_key);
  if (rope.has(original_positions_key)) return rope.positive(original_positions_key);
  return static_cast<double>(positions_of(config, family.default_positions));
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

RopeSpec parse_rope(const JsonFields& config, const Family& family) {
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
    fields.refuse_unsupported(type_key, "zrun has the rope types 'default', 'linear' and 'llama3'");
  }
  rope.factor = fields.positive("factor");
  if (type == "llama3") {
    rope.bands = {fields.positive("low_freq_factor"), fields.positive("high_freq_factor"),
                  original_positions(config, fields, family)};
  }
  return rope;
}

void set_windows(const JsonFields& config, Windows windows, std::vector<LayerSpec>& layers) {
  constexpr int64_t default_window = 4096;
  constexpr int64_t default_full_layers = 28;
  if (windows == Windows::none) return;
  if (windows == Windows::some_layers && !config.flag_or("use_sliding_window", false)) return;
  const int64_t window = nullable_integer(config, "sliding_window", {1, gibi}, default_window).value_or(0);

  if (config.has("layer_types")) {
    const Json& types = config.array("layer_types");
    if (types.size() != layers.size()) config.reject("layer_types", "one entry for each layer");
    for (size_t i = 0; i < layers.size(); ++i) {
      if (types[i] != "sliding_attention" && types[i] != "full_attention") {
        config.refuse_unsupported("layer_types", "zrun has 'full_attention' and 'sliding_attention'");
      }
      layers[i].window = types[i] == "sliding_attention" ? window : 0;
    }
    return;
  }
  const int64_t full_layers =
      windows == Windows::every_layer
          ? 0
          : nullable_integer(config, "max_window_layers", {0, max_size}, default_full_layers).value_or(0);
  for (int64_t i = full_layers; i < std::ssize(layers); ++i) layers[i].window = window;
}

LayerSpec parse_layer(const JsonFields& config, const Family& family) {
  LayerSpec layer{
      .heads = config.integer("num_attention_heads", 1, max_heads),
      .mlp_width = family.has_block_configs ? 0 : config.integer("intermediate_size", 1, max_size),
      .query_key_norm = family.query_key_norm,
      .norm_placement = family.norm_placement};
  layer.kv_heads =
      nullable_integer(config, "num_key_value_heads", {1, max_heads + 1}, family.default_kv_heads)
          .value_or(layer.heads);
  if (layer.heads % layer.kv_heads != 0) {
    config.reject("num_key_value_heads", fmt::format("a divisor of num_attention_heads ({})", layer.heads));
  }
  layer.output_bias = family.biases >= Biases::attention_option && config.flag_or("attention_bias", false);
  layer.qkv_bias = layer.output_bias || family.biases == Biases::qkv;
  layer.mlp_bias = family.biases == Biases::attention_and_mlp_options && config.flag_or("mlp_bias", false);
  return layer;
}

// Any other key that is set, such as a window or sparse weights, would change the arithmetic.
Sublayer parse_sublayer(const JsonFields& block, std::string_view key,
                        std::initializer_list<std::string_view> sizes) {
  const JsonFields fields = block.object(key);
  if (fields.flag_or("no_op", false)) return Sublayer::none;
  for (const auto& [name, value] : block.required(key).items()) {
    const bool known = name == "replace_with_linear" || std::ranges::find(sizes, name) != sizes.end();
    if (!known && !value.is_null() && value != false) {
      fields.refuse_unsupported(name, "zrun has plain attention and MLPs");
    }
  }
  return fields.flag_or("replace_with_linear", false) ? Sublayer::linear : Sublayer::whole;
}

int64_t parse_mlp_width(const JsonFields& ffn, int64_t width) {
  constexpr int64_t multiple = 256;
  if (ffn.has("intermediate_size")) return ffn.integer("intermediate_size", 1, max_size);
  const double exact = 2 * ffn.positive("ffn_mult") * static_cast<double>(width) / 3;
  if (exact < 1 || exact > max_size) {
    ffn.reject("ffn_mult", fmt::format("a factor that gives a width from 1 to {}", max_size));
  }
  return round_up(static_cast<int64_t>(exact), multiple);
}

void apply_block_configs(const JsonFields& config, DecoderSpec& spec) {
  const Json& blocks = config.array("block_configs");
  if (blocks.size() != spec.layers.size()) config.reject("block_configs", "one entry for each layer");
  for (size_t i = 0; i < blocks.size(); ++i) {
    const JsonFields block(blocks[i], fmt::format("{}: block_configs[{}]", config.origin(), i));
    LayerSpec& layer = spec.layers[i];
    layer.attention = parse_sublayer(block, "attention", {"n_heads_in_group"});
    layer.mlp = parse_sublayer(block, "ffn", {"ffn_mult", "intermediate_size"});
    if (layer.mlp == Sublayer::whole) layer.mlp_width = parse_mlp_width(block.object("ffn"), spec.width);
    if (layer.attention != Sublayer::whole) {
      layer.heads = layer.kv_heads = 0;
      continue;
    }
    const JsonFields attention = block.object("attention");
    const int64_t group = attention.integer("n_heads_in_group", 1, layer.heads);
    if (layer.heads % group != 0) {
      attention.reject("n_heads_in_group", fmt::format("a divisor of num_attention_heads ({})", layer.heads));
    }
    layer.kv_heads = layer.heads / group;
  }
}

}  // namespace

DecoderSpec parse_hf_config(const JsonFields& config) {
  const Family& family = find_family(config);
  refuse_unsupported_options(config);
  refuse_named_weights(config);
  const LayerSpec layer = parse_layer(config, family);
  DecoderSpec spec{
      .vocabulary = config.integer("vocab_size", 1, max_size),
      .width = config.integer("hidden_size", 1, max_size),
      .layers = std::vector(config.integer("num_hidden_layers", 1, max_layers), layer),
      .rope = parse_rope(config, family),
      .norm_epsilon = static_cast<float>(config.positive_or("rms_norm_eps", family.default_norm_epsilon)),
      .tied_embedding = config.flag_or("tie_word_embeddings", false),
      .initial_deviation = static_cast<float>(config.positive_or("initializer_range", 0.02))};
  set_windows(config, family.windows, spec.layers);
  if (family.has_block_configs) apply_block_configs(config, spec);

  constexpr int64_t max_head_size = 4096;
  spec.head_size = nullable_integer(config, "head_dim", {2, max_head_size + 1}, family.default_head_size)
                       .value_or(spec.width / layer.heads);
  if (spec.head_size == 0 || spec.head_size % 2 != 0) {
    throw InputError(
        "{}: the head size is {}, and rope needs a positive even one; change head_dim or hidden_size",
        config.origin(), spec.head_size);
  }
  // As in PyTorch, a negative index counts from the end.
  if (const auto padding = nullable_integer(config, "pad_token_id", {-spec.vocabulary, spec.vocabulary},
                                            family.default_padding_token)) {
    spec.padding_token = (*padding + spec.vocabulary) % spec.vocabulary;
  }
  return spec;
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
  // Without rope, the field may be the size of a table of weights.
  if (!is_known && !config.has(key) && !config.has("rope_theta")) return false;
  const int64_t positions = positions_of(config, is_known ? family->default_positions : sequence_len);
  if (sequence_len <= positions) return false;
  if (config.has(key)) {
    const JsonFields rope = config.object(key);
    require_rope_to_ignore_positions(config, rope, positions, sequence_len);
    for (const auto& [layer_type, own] : config.required(key).items()) {
      if (own.is_object()) {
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
