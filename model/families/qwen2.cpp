// Qwen2 and Qwen2.5: Llama with biases on q, k and v, and optional sliding windows.

#include "model/families/family.h"

namespace zrun {
namespace {

DecoderSpec parse_qwen2(const JsonFields& config, const Family::Defaults& defaults) {
  const LlamaParts parts(config, defaults);
  return parts.decoder([&](size_t index) -> LayerSpec {
    AttentionSpec attention = parts.attention(true, parts.qwen_window(index));
    attention.output.bias = false;
    return {parts.attention_block(attention), parts.mlp_block(parts.mlp(false))};
  });
}

}  // namespace

const Family qwen2_family{"qwen2", "Qwen2ForCausalLM", {.positions = 32768, .kv_heads = 32}, parse_qwen2};

}  // namespace zrun
