// Llama-Nemotron (DeciLM): a Llama in which each layer's entry of block_configs resizes its attention and
// its MLP, replaces them with a linear layer, or removes them.

#include "model/families/family.h"

namespace zrun {
namespace {

// False if the block was removed. Refuses any other key that is set, such as a window or sparse weights,
// because it would change the arithmetic.
bool has_block(const JsonFields& layer, std::string_view key, std::initializer_list<std::string_view> sizes) {
  const JsonFields block = layer.object(key);
  if (block.flag_or("no_op", false)) return false;
  for (const auto& [name, value] : layer.required(key).items()) {
    const bool known = name == "replace_with_linear" || std::ranges::find(sizes, name) != sizes.end();
    if (!known && !value.is_null() && value != false) {
      block.refuse_unsupported(name, "zrun supports only full attention and dense MLPs in block_configs");
    }
  }
  return true;
}

BodySpec nas_attention(const JsonFields& block, AttentionSpec attention) {
  if (block.flag_or("replace_with_linear", false)) return LinearSpec{"self_attn.linear_attn"};
  const int64_t group = block.integer("n_heads_in_group", 1, attention.heads);
  if (attention.heads % group != 0) {
    block.reject("n_heads_in_group", fmt::format("a divisor of num_attention_heads ({})", attention.heads));
  }
  attention.kv_heads = attention.heads / group;
  return attention;
}

BodySpec nas_mlp(const JsonFields& block, const LlamaParts& parts, bool bias) {
  constexpr int64_t multiple = 256;
  if (block.flag_or("replace_with_linear", false)) return LinearSpec{"mlp.linear_mlp"};
  if (block.has("intermediate_size")) return parts.mlp(bias, block.integer("intermediate_size", 1, max_size));
  const double exact = 2 * block.positive("ffn_mult") * static_cast<double>(parts.hidden_size()) / 3;
  if (exact < 1 || exact > max_size) {
    block.reject("ffn_mult", fmt::format("a factor that gives an intermediate size from 1 to {}", max_size));
  }
  return parts.mlp(bias, round_up(static_cast<int64_t>(exact), multiple));
}

DecoderSpec parse_nemotron_nas(const JsonFields& config, const Family::Defaults& defaults) {
  const LlamaParts parts(config, defaults);
  const AttentionSpec attention = parts.attention(config.flag_or("attention_bias", false));
  const bool mlp_bias = config.flag_or("mlp_bias", false);
  const Json& entries = config.array("block_configs");
  if (entries.size() != parts.layer_count()) config.reject("block_configs", "one entry for each layer");
  return parts.decoder([&](size_t index) {
    const JsonFields entry(entries[index], fmt::format("{}: block_configs[{}]", config.origin(), index));
    LayerSpec layer;
    if (has_block(entry, "attention", {"n_heads_in_group"})) {
      layer.push_back(parts.attention_block(nas_attention(entry.object("attention"), attention)));
    }
    if (has_block(entry, "ffn", {"ffn_mult", "intermediate_size"})) {
      layer.push_back(parts.mlp_block(nas_mlp(entry.object("ffn"), parts, mlp_bias)));
    }
    return layer;
  });
}

}  // namespace

const Family nemotron_nas_family{"nemotron-nas", "DeciLMForCausalLM", {}, parse_nemotron_nas};

}  // namespace zrun
