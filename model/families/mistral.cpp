// Mistral: Llama with sliding windows and without biases.

#include "model/families/family.h"

namespace zrun {
namespace {

DecoderSpec parse_mistral(const JsonFields& config, const Family::Defaults& defaults) {
  const LlamaParts parts(config, defaults);
  return parts.decoder([&](size_t index) -> LayerSpec {
    return {parts.attention_block(parts.attention(false, parts.window(index, 0))),
            parts.mlp_block(parts.mlp(false))};
  });
}

}  // namespace

const Family mistral_family{
    "mistral", "MistralForCausalLM", {.positions = 131072, .kv_heads = 8}, parse_mistral};

}  // namespace zrun
