#include "model/activations.h"

#include "model/parameters.h"

namespace zrun {
namespace {

// Takes buffers by their width, in elements for each token.
struct Taker {
  Arena& arena;
  DType type;
  int64_t tokens;

  Tensor values(int64_t width) const { return arena.take(MemoryUse::activations, type, tokens * width); }
  Tensor floats(int64_t width) const {
    return arena.take(MemoryUse::activations, DType::f32, tokens * width);
  }
  Tensor indices() const { return arena.take(MemoryUse::activations, DType::i32, tokens); }
  NormActivations norm(int64_t width, int64_t groups = 1) const { return {values(width), floats(groups)}; }
};

LayerSpec widest(const std::vector<LayerSpec>& layers) {
  LayerSpec result;
  for (const LayerSpec& layer : layers) {
    result.heads = std::max(result.heads, layer.heads);
    result.kv_heads = std::max(result.kv_heads, layer.kv_heads);
    result.mlp_width = std::max(result.mlp_width, layer.mlp_width);
    result.query_key_norm = std::max(result.query_key_norm, layer.query_key_norm);
  }
  return result;
}

LayerActivations take_layer(const Taker& take, const DecoderSpec& spec, const LayerSpec& layer) {
  const int64_t query_width = layer.heads * spec.head_size;
  const int64_t kv_width = layer.kv_heads * spec.head_size;
  const bool norms_heads = layer.query_key_norm != QueryKeyNorm::none;
  return {.attention_norm = take.norm(spec.width),
          .query_norm = norms_heads ? take.norm(query_width, layer.heads) : NormActivations{},
          .key_norm = norms_heads ? take.norm(kv_width, layer.kv_heads) : NormActivations{},
          .q = take.values(query_width),
          .k = take.values(kv_width),
          .v = take.values(kv_width),
          .attended = take.values(query_width),
          .log_sums = take.floats(layer.heads),
          .middle = take.values(spec.width),
          .mlp_norm = take.norm(spec.width),
          .gate = take.values(layer.mlp_width),
          .up = take.values(layer.mlp_width)};
}

LayerScratch take_scratch(const Taker& take, const DecoderSpec& spec, const LayerSpec& layer,
                          DeviceKind device) {
  const int64_t query_width = layer.heads * spec.head_size;
  LayerScratch scratch{.mlp_hidden = take.values(layer.mlp_width),
                       .d_norm = take.values(spec.width),
                       .d_attended = take.values(query_width),
                       .d_q = take.values(query_width),
                       .d_k = take.values(layer.kv_heads * spec.head_size),
                       .d_v = take.values(layer.kv_heads * spec.head_size),
                       .row_dots = take.floats(layer.heads)};
  // A GPU keeps these sums in registers.
  const bool needs_sums = take.type != DType::f32 && device == DeviceKind::cpu;
  scratch.d_q_sums = needs_sums ? take.floats(query_width) : scratch.d_q;
  return scratch;
}

LoraScratch take_lora(const Taker& take, const DecoderSpec& spec, const LoraSpec& lora) {
  const LayerSpec layer = widest(spec.layers);
  const int64_t features = std::max({spec.width, layer.heads * spec.head_size, layer.mlp_width});
  return {.sums = take.floats(lora.rank),
          .low = take.values(lora.rank),
          .d_low = take.values(lora.rank),
          .narrowed =
              take.type == DType::f32 ? Tensor{} : Taker{take.arena, take.type, lora.rank}.values(features),
          .dropped = lora.dropout > 0 ? take.values(features) : Tensor{}};
}

HeadActivations take_head(const Taker& take, const DecoderSpec& spec, DeviceKind device) {
  const int64_t rows = head_chunk_rows(spec, device, take.tokens);
  const Taker take_chunk{take.arena, take.type, rows};
  HeadActivations head{.selected = take.values(spec.width),
                       .norm = take.norm(spec.width),
                       .chunk_rows = rows,
                       .logits = take_chunk.floats(spec.vocabulary),
                       .losses = take.floats(1)};
  head.d_logits = take.type == DType::f32 ? head.logits : take_chunk.values(spec.vocabulary);
  return head;
}

LayerCache take_cache(const Taker& take, int64_t width) {
  return {take.values(width).shaped(take.tokens, width), take.values(width).shaped(take.tokens, width)};
}

}  // namespace

int64_t head_chunk_rows(const DecoderSpec& spec, DeviceKind device, int64_t tokens) {
  // Each chunk reads the head's weights and rewrites their gradient, so few rows a chunk would be slow.
  // A GPU does far more arithmetic in the time that it moves a byte, and so needs more.
  const int64_t chunk_logits = device == DeviceKind::cpu ? 16 * mebi : 256 * mebi;
  constexpr int64_t row_multiple = 128;
  return std::min(std::max(chunk_logits / spec.vocabulary / row_multiple, int64_t{1}) * row_multiple, tokens);
}

Activations::Activations(Arena& arena, const DecoderSpec& spec, const DecoderOptions& options)
    : recompute(options.recompute) {
  const Taker take{arena, options.type, options.samples * options.longest_sample};
  batch = {.tokens = take.indices(),
           .positions = take.indices(),
           .sample_starts = arena.take(MemoryUse::activations, DType::i32,
                                       std::max(options.samples, options.packed_samples) + 1),
           .target_rows = take.indices(),
           .targets = take.indices()};
  rope_table = arena.take(MemoryUse::buffers, DType::f32, options.longest_sample * spec.head_size)
                   .shaped(options.longest_sample, spec.head_size);
  for (size_t i = 0; i <= spec.layers.size(); ++i) {
    const bool reuses = options.offloads_inputs && i >= 2;
    hidden.push_back(reuses ? Tensor(hidden[i - 2]) : take.values(spec.width));
    if (reuses) {
      offloaded.push_back(
          arena.take(MemoryUse::activations, options.type, take.tokens * spec.width, MemoryPlace::pinned));
    }
  }
  if (recompute) {
    layers.assign(spec.layers.size(), take_layer(take, spec, widest(spec.layers)));
  } else {
    for (const LayerSpec& layer : spec.layers) layers.push_back(take_layer(take, spec, layer));
  }
  scratch = take_scratch(take, spec, widest(spec.layers), options.device);
  if (spec.lora) lora = take_lora(take, spec, *spec.lora);
  for (size_t i = 0; i < layers.size() && spec.lora && !recompute; ++i) {
    constexpr int64_t adapters = LayerParameters::most_linear_maps;
    layers[i].lows = take.values(adapters * spec.lora->rank).shaped(adapters, take.tokens * spec.lora->rank);
  }
  head = take_head(take, spec, options.device);
  d_hidden = take.values(spec.width);

  if (options.weighs_targets) batch.target_weights = take.floats(1);
  const int64_t sequences = options.sampled_sequences;
  expect(sequences <= take.tokens, "room for a token of each sampled sequence");
  batch.draws = arena.take(MemoryUse::activations, DType::i32, sequences);
  batch.cache_rows = arena.take(MemoryUse::activations, DType::i32,
                                sequences * int64_t{sizeof(CacheRows) / sizeof(int32_t)});
  const Taker take_cached{arena, options.type, sequences * options.longest_sample};
  for (const LayerSpec& layer : spec.layers) {
    caches.push_back(take_cache(take_cached, layer.kv_heads * spec.head_size));
  }
}

}  // namespace zrun
