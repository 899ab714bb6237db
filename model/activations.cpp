#include "model/activations.h"

#include "model/parameters.h"

namespace zrun {
namespace {

// Takes buffers of `rows` rows from the arena.
struct BufferTaker {
  Arena& arena;
  const DecoderOptions& options;
  int64_t rows;

  BufferTaker with_rows(int64_t count) const { return {arena, options, count}; }
  Tensor of(DType type, int64_t columns) const {
    return arena.take(MemoryUse::activations, type, rows * columns);
  }
  Tensor values(int64_t columns) const { return of(options.type, columns); }

  BufferSize size_of(const BufferId& buffer) const {
    const bool needs_accumulators = options.type != DType::f32 && options.device == DeviceKind::cpu;
    if (buffer.type == BufferType::cpu_accumulator && !needs_accumulators) return {};
    return {buffer.type == BufferType::activation ? options.type : DType::f32, rows * buffer.columns};
  }

  // Takes these layers' buffers of one lifetime, all from the same memory.
  void overlay(Lifetime lifetime, std::span<const DecoderLayer> layers, std::span<LayerBuffers> out) const {
    std::vector<std::vector<BufferSize>> sizes(layers.size());
    for (size_t layer = 0; layer < layers.size(); ++layer) {
      for (const BufferId& buffer : layers[layer].buffers) {
        sizes[layer].push_back(buffer.lifetime == lifetime ? size_of(buffer) : BufferSize{});
      }
    }
    const std::vector<std::vector<Tensor>> taken = arena.take_overlaid(MemoryUse::activations, sizes);
    for (size_t layer = 0; layer < layers.size(); ++layer) {
      out[layer].by_index.resize(taken[layer].size());
      for (const BufferId& buffer : layers[layer].buffers) {
        if (buffer.lifetime == lifetime) out[layer].by_index[buffer.index] = taken[layer][buffer.index];
      }
    }
  }
};

std::vector<LayerBuffers> take_layers(const BufferTaker& take, std::span<const DecoderLayer> layers,
                                      int64_t lora_rank) {
  const DecoderOptions& options = take.options;
  std::vector<LayerBuffers> buffers(layers.size());
  take.overlay(Lifetime::scratch, layers, buffers);
  if (options.recompute) take.overlay(Lifetime::saved, layers, buffers);
  const BufferTaker take_cache = take.with_rows(options.sampled_sequences * options.longest_sample);
  for (size_t index = 0; index < layers.size(); ++index) {
    take_cache.overlay(Lifetime::cache, layers.subspan(index, 1), {&buffers[index], 1});
    if (options.recompute) continue;
    take.overlay(Lifetime::saved, layers.subspan(index, 1), {&buffers[index], 1});
    const int64_t adapters = layers[index].adapters;
    buffers[index].lora_hidden = take.values(adapters * lora_rank).shaped(adapters, take.rows * lora_rank);
  }
  return buffers;
}

LoraScratch take_lora(const BufferTaker& take, const DecoderParameters& parameters, const LoraSpec& lora) {
  int64_t inputs = 0;
  int64_t features = parameters.embedding.adapter ? parameters.head.in_features : 0;
  parameters.for_each_linear([&](const LinearLayer& linear) {
    if (!linear.adapter) return;
    inputs = std::max(inputs, linear.in_features);
    features = std::max({features, inputs, linear.out_features});
  });
  return {
      .sums = take.of(DType::f32, lora.rank),
      .hidden = take.values(lora.rank),
      .d_hidden = take.values(lora.rank),
      .cast_matrix = take.options.type == DType::f32 ? Tensor{} : take.with_rows(lora.rank).values(features),
      .dropped = lora.dropout > 0 ? take.values(inputs) : Tensor{}};
}

Tensor take_cast_weight(const BufferTaker& take, const DecoderSpec& spec,
                        const DecoderParameters& parameters) {
  int64_t elements = 0;
  parameters.for_each_linear([&](const LinearLayer& linear) {
    const ParameterStorage& storage = parameters.layout.parameter(linear.weight).traits.storage;
    // What an adapter trains is always fp32.
    const DType stored = spec.lora && !storage.frozen ? DType::f32 : storage.type.value_or(take.options.type);
    if (stored != take.options.type) elements = std::max(elements, linear.in_features * linear.out_features);
  });
  return take.with_rows(1).values(elements);
}

HeadActivations take_head(const BufferTaker& take, const DecoderSpec& spec, const DecoderLayer& head_layer) {
  const BufferTaker take_chunk = take.with_rows(head_chunk_rows(spec, take.options.device, take.rows));
  HeadActivations head{
      .buffers = take_layers(take, {&head_layer, 1}, spec.lora ? spec.lora->rank : 0).front(),
      .selected = take.values(spec.hidden_size),
      .normed = take.values(spec.hidden_size),
      .chunk_rows = take_chunk.rows,
      .logits = take_chunk.of(DType::f32, spec.vocabulary),
      .losses = take.of(DType::f32, 1)};
  head.d_logits = take.options.type == DType::f32 ? head.logits : take_chunk.values(spec.vocabulary);
  return head;
}

BatchBuffers take_batch(const BufferTaker& take) {
  const DecoderOptions& options = take.options;
  expect(options.sampled_sequences <= take.rows, "room for a token of each sampled sequence");
  const BufferTaker take_sampled = take.with_rows(options.sampled_sequences);
  return {.tokens = take.of(DType::i32, 1),
          .positions = take.of(DType::i32, 1),
          .sample_starts =
              take.with_rows(std::max(options.samples, options.packed_samples) + 1).of(DType::i32, 1),
          .target_rows = take.of(DType::i32, 1),
          .targets = take.of(DType::i32, 1),
          .target_weights = options.weighs_targets ? take.of(DType::f32, 1) : Tensor{},
          .draws = take_sampled.of(DType::i32, 1),
          .cache_rows = take_sampled.of(DType::i32, sizeof(CacheRows) / sizeof(int32_t))};
}

}  // namespace

int64_t head_chunk_rows(const DecoderSpec& spec, DeviceKind device, int64_t tokens) {
  // Each chunk reads the head's weights and rewrites their gradient, so small chunks are bound by memory
  // bandwidth. A GPU has far more FLOPs per byte of bandwidth than a CPU, and needs larger chunks.
  const int64_t chunk_logits = device == DeviceKind::cpu ? 16 * mebi : 256 * mebi;
  constexpr int64_t row_multiple = 128;
  return std::min(std::max(chunk_logits / spec.vocabulary / row_multiple, int64_t{1}) * row_multiple, tokens);
}

Activations::Activations(Arena& arena, const DecoderSpec& spec, const DecoderParameters& parameters,
                         const DecoderOptions& options)
    : recompute(options.recompute) {
  const BufferTaker take{arena, options, options.samples * options.longest_sample};
  batch = take_batch(take);
  if (parameters.embedding.trained_rows) batch.trained_rows = take.of(DType::i32, 1);
  for (const RopeTable& table : parameters.rope_tables) {
    rope_tables.push_back(arena.take(MemoryUse::buffers, DType::f32, options.longest_sample * table.channels)
                              .shaped(options.longest_sample, table.channels));
  }
  for (size_t i = 0; i <= spec.layers.size(); ++i) {
    const bool reuses = options.offloads_inputs && i >= 2;
    hidden.push_back(reuses ? Tensor(hidden[i - 2]) : take.values(spec.hidden_size));
    if (reuses) {
      offloaded.push_back(arena.take(MemoryUse::activations, options.type, take.rows * spec.hidden_size,
                                     MemoryPlace::pinned));
    }
  }
  layers = take_layers(take, parameters.layers, spec.lora ? spec.lora->rank : 0);
  if (spec.lora) lora = take_lora(take, parameters, *spec.lora);
  cast_weight = take_cast_weight(take, spec, parameters);
  head = take_head(take, spec, parameters.head_layer);
  d_hidden = take.values(spec.hidden_size);
  d_branch = take.values(spec.hidden_size);
}

}  // namespace zrun
