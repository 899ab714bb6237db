// OLMo 2: the norms follow the attention and the MLP, and queries and keys are normalized across all heads.

#include "model/families/family.h"

namespace zrun {
namespace {

DecoderSpec parse_olmo2(const JsonFields& config, const Family::Defaults& defaults) {
  const LlamaParts parts(config, defaults);
  return parts.decoder([&](size_t /*index*/) -> LayerSpec {
    AttentionSpec attention = parts.attention(config.flag_or("attention_bias", false));
    attention.norms = {parts.norm("self_attn.q_norm"), parts.norm("self_attn.k_norm"), false};
    return {{.body = attention, .norm_after = parts.norm("post_attention_layernorm")},
            {.body = parts.mlp(false), .norm_after = parts.norm("post_feedforward_layernorm")}};
  });
}

}  // namespace

const Family olmo2_family{
    "olmo2", "Olmo2ForCausalLM", {.norm_epsilon = 1e-5, .padding_token = 1}, parse_olmo2};

}  // namespace zrun
