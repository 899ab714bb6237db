// Qwen3: Llama with a norm on each head of the queries and keys, and optional sliding windows.

#include "model/families/family.h"

namespace zrun {
namespace {

DecoderSpec parse_qwen3(const JsonFields& config, const Family::Defaults& defaults) {
  const LlamaParts parts(config, defaults);
  return parts.decoder([&](size_t index) -> LayerSpec {
    AttentionSpec attention =
        parts.attention(config.flag_or("attention_bias", false), parts.qwen_window(index));
    attention.norms = {parts.norm("self_attn.q_norm"), parts.norm("self_attn.k_norm"), true};
    return {parts.attention_block(attention), parts.mlp_block(parts.mlp(false))};
  });
}

}  // namespace

const Family qwen3_family{
    "qwen3", "Qwen3ForCausalLM", {.positions = 32768, .kv_heads = 32, .head_size = 128}, parse_qwen3};

}  // namespace zrun
