#include "model/activations.h"

#include "model/parameters.h"

namespace zrun {
namespace {

// Collects buffers in numbered groups that are never in use at the same time, and so can share memory.
class Overlay {
 public:
  // `place` must not move until take() has filled it.
  void add(size_t group, Tensor& place, BufferSize size) {
    sizes_.resize(std::max(sizes_.size(), group + 1));
    places_.resize(sizes_.size());
    sizes_[group].push_back(size);
    places_[group].push_back(&place);
  }
  size_t groups() const { return sizes_.size(); }

  void take(Arena& arena) const {
    const std::vector<std::vector<Tensor>> taken = arena.take_overlaid(MemoryUse::activations, sizes_);
    for (size_t group = 0; group < taken.size(); ++group) {
      for (size_t i = 0; i < taken[group].size(); ++i) *places_[group][i] = taken[group][i];
    }
  }

 private:
  std::vector<std::vector<BufferSize>> sizes_;
  std::vector<std::vector<Tensor*>> places_;
};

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

  BufferSize size_of(const BufferSpec& buffer) const {
    const bool needs_accumulators = options.type != DType::f32 && options.device == DeviceKind::cpu;
    if (buffer.type == BufferType::cpu_accumulator && !needs_accumulators) return {};
    return {buffer.type == BufferType::activation ? options.type : DType::f32, rows * buffer.columns};
  }
  Tensor buffer(const BufferSpec& spec) const {
    const auto [type, elements] = size_of(spec);
    return arena.take(MemoryUse::activations, type, elements);
  }
};

// Takes what the layer has to itself, and adds what it shares to the overlays.
void take_layer(const BufferTaker& take, const DecoderLayer& layer, LayerBuffers& buffers, Overlay& scratch,
                Overlay& recomputed) {
  const DecoderOptions& options = take.options;
  const bool keeps = !options.tiling.enabled && !(options.recompute && options.offloads_inputs);
  const size_t first_block = scratch.groups();
  const size_t own_group = recomputed.groups();
  buffers.resize(layer.buffers.size());
  for (size_t index = 0; index < buffers.size(); ++index) {
    const BufferSpec& spec = layer.buffers[index];
    Buffer& buffer = buffers[index];
    buffer = {.columns = spec.columns, .holds_one_tile = spec.per_tile && options.tiling.enabled};
    if (spec.lifetime == Lifetime::cache) {
      buffer.memory = take.with_rows(options.sampled_sequences * options.longest_sample).buffer(spec);
    } else if (spec.lifetime == Lifetime::kept) {
      if (keeps) buffer.memory = take.buffer(spec);
    } else if (buffer.holds_one_tile) {
      scratch.add(first_block + spec.block, buffer.memory, take.with_rows(options.tile_rows()).size_of(spec));
    } else if (spec.lifetime == Lifetime::scratch) {
      scratch.add(first_block + spec.block, buffer.memory, take.size_of(spec));
    } else if (options.recompute) {
      recomputed.add(own_group, buffer.memory, take.size_of(spec));
    } else {
      buffer.memory = take.buffer(spec);
    }
  }
}

LoraScratch take_lora(const BufferTaker& take, const DecoderParameters& parameters, const LoraSpec& lora,
                      int64_t head_rows) {
  const DecoderOptions& options = take.options;
  int64_t ranks = lora.rank;
  int64_t input_elements = 0;
  int64_t weight_elements = 0;
  const auto note_unit_of = [&](const LoraAdapter& adapter) {
    const Unit& unit = parameters.layout.units()[parameters.layout.parameter(adapter.a).unit];
    weight_elements = std::max(weight_elements, unit.segments[trained_segment].used_elements);
  };
  const auto note = [&](const LinearGroup& group, int64_t rows) {
    if (!group.adapters()) return;
    ranks = std::max(ranks, group.adapters()->ranks());
    input_elements = std::max(input_elements, rows * group.in_features());
    note_unit_of(group.adapters()->members().front().adapter);
  };
  if (parameters.embedding.adapter) note_unit_of(*parameters.embedding.adapter);
  for (const DecoderLayer& layer : parameters.layers) {
    for (const BlockLinears& linears : layer.linears) note(linears.group, options.tile_rows());
  }
  note(parameters.head_group(), head_rows);
  const BufferTaker take_flat = take.with_rows(1);
  return {.sums = parameters.embedding.adapter ? take.of(DType::f32, lora.rank) : Tensor{},
          .hidden = take.values(ranks),
          .d_hidden = take.values(ranks),
          .weights = options.type == DType::f32 ? Tensor{} : take_flat.values(weight_elements),
          .dropped = lora.dropout > 0 ? take_flat.values(input_elements) : Tensor{}};
}

// There is room for the weights of one matmul. With tiles there is room for all of a block's, so that they
// are not converted again for each tile.
Tensor take_converted_weights(const BufferTaker& take, const DecoderSpec& spec,
                              const DecoderParameters& parameters) {
  const DecoderOptions& options = take.options;
  int64_t most = 0;
  const auto add = [&](const LinearGroup& group, int64_t& in_block) {
    for (const LinearGroup::Run& run : group.runs()) {
      const ParameterStorage& storage = parameters.layout.parameter(run.weight.first).traits.storage;
      // What an adapter trains is always fp32.
      const DType stored = spec.lora && !storage.frozen ? DType::f32 : storage.type.value_or(options.type);
      if (stored == options.type) continue;
      const int64_t elements = ConvertedWeights::room_for(run.weight.elements.size());
      in_block += elements;
      most = std::max(most, options.tiling.enabled ? in_block : elements);
    }
  };
  for (const DecoderLayer& layer : parameters.layers) {
    std::vector<int64_t> in_blocks(layer.blocks.size());
    for (const BlockLinears& linears : layer.linears) add(linears.group, in_blocks[linears.block]);
  }
  int64_t in_head = 0;
  add(parameters.head_group(), in_head);
  return take.with_rows(1).values(most);
}

// The head runs between the layers' two passes, when no block needs its scratch memory.
void take_head(const BufferTaker& take, const DecoderSpec& spec, const DecoderLayer& head_layer,
               HeadActivations& head, Overlay& scratch) {
  const DecoderOptions& options = take.options;
  const int64_t rows = head.chunk_rows = head_chunk_rows(spec, options.device, take.rows);
  for (const BufferSpec& buffer : head_layer.buffers) {
    head.buffers.push_back({take.with_rows(rows).buffer(buffer), buffer.columns});
  }
  head.losses = take.of(DType::f32, 1);
  const size_t group = scratch.groups();
  for (Tensor* place : {&head.selected, &head.normed, &head.d_normed}) {
    scratch.add(group, *place, {options.type, rows * spec.hidden_size});
  }
  const int64_t sampled_rows = ceil_div(rows * element_bytes(options.logits_type()), sizeof(float));
  scratch.add(group, head.sampled_logits, {DType::f32, sampled_rows * spec.vocabulary});
  if (options.logits_type() != options.type) {
    scratch.add(group, head.d_logits, {options.type, rows * spec.vocabulary});
  }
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

int64_t Tiling::rows(DeviceKind device, int64_t tokens) const {
  if (!enabled) return tokens;
  // Each tile reads the weights and rewrites their gradient. At these sizes, the matmuls hide that.
  const int64_t by_default = device == DeviceKind::cpu ? kibi : 4 * kibi;
  const int64_t most = least_tiles > 0 ? ceil_div(tokens, least_tiles) : by_default;
  return most >= tokens ? tokens : static_cast<int64_t>(std::bit_floor<uint64_t>(most));
}

int64_t head_chunk_rows(const DecoderSpec& spec, DeviceKind device, int64_t tokens) {
  // Each chunk reads the head's weights and rewrites their gradient, so small chunks are bound by memory
  // bandwidth. A GPU has far more FLOPs per byte of bandwidth than a CPU, and needs larger chunks.
  const int64_t chunk_logits = device == DeviceKind::cpu ? 16 * mebi : 256 * mebi;
  const int64_t multiples = std::max<int64_t>(chunk_logits / spec.vocabulary / head_row_multiple, 1);
  return std::min(multiples * head_row_multiple, tokens);
}

Activations::Activations(Arena& arena, const DecoderSpec& spec, const DecoderParameters& parameters,
                         const DecoderOptions& decoder_options)
    : options(decoder_options), layers(parameters.layers.size()) {
  const BufferTaker take{arena, options, options.tokens()};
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
  d_hidden = take.values(spec.hidden_size);

  Overlay scratch;
  Overlay recomputed;
  for (size_t i = 0; i < layers.size(); ++i) {
    take_layer(take, parameters.layers[i], layers[i], scratch, recomputed);
  }
  take_head(take, spec, parameters.head_layer, head, scratch);
  scratch.take(arena);
  recomputed.take(arena);
  head.logits =
      Tensor::vector(head.sampled_logits.data, options.logits_type(), head.chunk_rows * spec.vocabulary);
  if (options.logits_type() == options.type) head.d_logits = head.logits;

  if (spec.lora) lora = take_lora(take, parameters, *spec.lora, head.chunk_rows);
  converted_weights = take_converted_weights(take, spec, parameters);
}

}  // namespace zrun
