#include "model/parameters.h"

#include "model/lora.h"

namespace zrun {
namespace {

LayerParameters add_layer(ModelLayout& layout, const DecoderSpec& spec, size_t index) {
  const LayerSpec& layer = spec.layers[index];
  const auto add = [&](std::string_view module, std::string_view kind, Shape shape) {
    return layout.add_parameter(fmt::format("model.layers.{}.{}.{}", index, module, kind), std::move(shape));
  };
  const auto norm = [&](std::string_view module, int64_t width) { return add(module, "weight", {width}); };
  const auto linear = [&](std::string_view module, int64_t out, int64_t in, bool has_bias) {
    return LinearParameters{add(module, "weight", {out, in}),
                            has_bias ? std::optional(add(module, "bias", {out})) : std::nullopt};
  };
  const int64_t query_width = layer.heads * spec.head_size;
  const int64_t kv_width = layer.kv_heads * spec.head_size;
  const bool norms_first = layer.norm_placement == NormPlacement::before_sublayers;

  LayerParameters added{.unit = layout.add_unit(UnitKind::layer)};
  if (layer.attention != Sublayer::none) {
    added.attention_norm = norm(norms_first ? "input_layernorm" : "post_attention_layernorm", spec.width);
  }
  if (layer.attention == Sublayer::whole) {
    added.query = linear("self_attn.q_proj", query_width, spec.width, layer.qkv_bias);
    added.key = linear("self_attn.k_proj", kv_width, spec.width, layer.qkv_bias);
    added.value = linear("self_attn.v_proj", kv_width, spec.width, layer.qkv_bias);
    added.output = linear("self_attn.o_proj", spec.width, query_width, layer.output_bias);
  } else if (layer.attention == Sublayer::linear) {
    added.output = linear("self_attn.linear_attn", spec.width, spec.width, false);
  }
  if (layer.mlp != Sublayer::none) {
    added.mlp_norm =
        norm(norms_first ? "post_attention_layernorm" : "post_feedforward_layernorm", spec.width);
  }
  if (layer.mlp == Sublayer::whole) {
    added.gate = linear("mlp.gate_proj", layer.mlp_width, spec.width, layer.mlp_bias);
    added.up = linear("mlp.up_proj", layer.mlp_width, spec.width, layer.mlp_bias);
    added.down = linear("mlp.down_proj", spec.width, layer.mlp_width, layer.mlp_bias);
  } else if (layer.mlp == Sublayer::linear) {
    added.down = linear("mlp.linear_mlp", spec.width, spec.width, false);
  }
  if (layer.query_key_norm != QueryKeyNorm::none) {
    const bool each_head = layer.query_key_norm == QueryKeyNorm::each_head;
    added.query_norm = norm("self_attn.q_norm", each_head ? spec.head_size : query_width);
    added.key_norm = norm("self_attn.k_norm", each_head ? spec.head_size : kv_width);
  }
  return added;
}

}  // namespace

DecoderParameters::DecoderParameters(const DecoderSpec& spec)
    : embedding_unit(layout.add_unit(spec.tied_embedding ? UnitKind::tied : UnitKind::edge)),
      embedding(layout.add_parameter("model.embed_tokens.weight", {spec.vocabulary, spec.width})),
      head_unit(embedding_unit),
      head(embedding) {
  const auto add_final_norm = [&] { final_norm = layout.add_parameter("model.norm.weight", {spec.width}); };
  if (spec.tied_embedding) add_final_norm();
  for (size_t index = 0; index < spec.layers.size(); ++index) {
    layers.push_back(add_layer(layout, spec, index));
  }
  if (!spec.tied_embedding) {
    head_unit = layout.add_unit(UnitKind::edge);
    head = layout.add_parameter(std::string(head_tensor_name), {spec.vocabulary, spec.width});
    add_final_norm();
  }
  if (spec.lora) add_adapters(*spec.lora, *this);
}

}  // namespace zrun
