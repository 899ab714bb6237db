#pragma once

#include "compute/arena.h"
#include "model/spec.h"

namespace zrun {

struct DecoderParameters;

// Token-wise work can run on a tile of a micro-batch's tokens at a time. Its buffers then hold one tile, and
// the backward pass recomputes them.
struct Tiling {
  bool enabled = false;
  int64_t least_tiles = 0;  // 0 for tiles of the device's default size.

  // The tokens in each tile but the last. With several tiles, this is a power of two.
  int64_t rows(DeviceKind device, int64_t tokens) const;
};

struct DecoderOptions {
  DType type = DType::f32;
  int64_t samples = 1;  // A micro-batch has room for samples * longest_sample tokens.
  int64_t longest_sample = 1;
  bool recompute = false;  // Gradient checkpointing: keep only each layer's input.
  DeviceKind device = DeviceKind::cpu;
  bool offloads_inputs = false;   // Keep the layers' inputs in pinned host memory.
  int64_t packed_samples = 0;     // With packing, the most samples in a micro-batch.
  bool weighs_targets = false;    // Micro-batches may have target_weights.
  int64_t sampled_sequences = 0;  // The KV cache has room for this many sequences of the longest length.
  Tiling tiling;

  int64_t tokens() const { return samples * longest_sample; }
  int64_t tile_rows() const { return tiling.rows(device, tokens()); }
  // On a GPU, bf16 logits halve the memory traffic of the loss. A CPU's chunks are small enough to cache.
  DType logits_type() const { return device == DeviceKind::cpu ? DType::f32 : type; }
};

enum class Lifetime {
  saved,    // From a layer's forward pass to its backward pass, or from its recomputation.
  kept,     // Small enough to spare its recomputation. It is absent with tiles, or if inputs are offloaded.
  scratch,  // Within one pass of a block. All blocks and the head share this memory.
  cache,    // Across sampling steps. It has a row for each cached token.
};

enum class BufferType {
  activation,  // DecoderOptions::type
  f32,
  cpu_accumulator,  // fp32 sums for a bf16 result. Empty in fp32, and on a GPU, which uses registers.
};

// A [tokens, columns] buffer that a block has asked the ModelBuilder for.
struct BufferSpec {
  Lifetime lifetime = Lifetime::saved;
  BufferType type = BufferType::activation;
  int64_t columns = 0;
  size_t block = 0;       // Among the layer's blocks.
  bool per_tile = false;  // No tile reads what another has written.
};

// Some columns of one of a layer's buffers.
struct BufferId {
  size_t index = 0;
  Range columns;

  BufferId part(Range own_columns) const { return {index, own_columns.shifted(columns.begin)}; }
};

// The memory behind a BufferSpec.
struct Buffer {
  Tensor memory;
  int64_t columns = 0;
  bool holds_one_tile = false;
};
using LayerBuffers = std::vector<Buffer>;

// Shared by all adapters.
struct LoraScratch {
  Tensor sums;  // [tokens, rank] f32, for an embedding's adapter.
  Tensor hidden;
  Tensor d_hidden;
  Tensor weights;  // One unit's trained segment in the activations' type. Absent if that is fp32.
  Tensor dropped;  // The input after dropout, or its gradient.
};

// A MicroBatch or a SamplingStep on the device.
struct BatchBuffers {
  Tensor tokens;
  Tensor positions;
  Tensor sample_starts;
  Tensor target_rows;
  Tensor targets;
  Tensor target_weights;
  Tensor trained_rows;  // Each token's index among the embedding's TrainedRows, or -1.
  Tensor draws;
  Tensor cache_rows;
  std::optional<int64_t> first_cache_row;
  int64_t longest_sample = 0;
};

// All but the losses hold one chunk.
struct HeadActivations {
  int64_t chunk_rows = 0;
  LayerBuffers buffers;
  Tensor selected;  // Rows of the residual stream that have a target.
  Tensor normed;
  Tensor d_normed;
  Tensor logits;
  Tensor d_logits;        // The same buffer as `logits` if that has the activations' type.
  Tensor sampled_logits;  // The memory of `logits` as fp32, which may be fewer rows.
  Tensor losses;
};

// A GPU's matmuls work on tiles of this many rows, so other counts waste part of a tile.
constexpr int64_t head_row_multiple = 128;

// The most of a micro-batch's tokens that the head takes at once.
int64_t head_chunk_rows(const DecoderSpec& spec, DeviceKind device, int64_t tokens);

// Every buffer that a decoder computes in. They are flat, and sized for the largest micro-batch.
struct Activations {
  Activations(Arena& arena, const DecoderSpec& spec, const DecoderParameters& parameters,
              const DecoderOptions& decoder_options);

  DecoderOptions options;
  BatchBuffers batch;
  std::vector<Tensor> rope_tables;  // As DecoderParameters::rope_tables.
  // The input of each layer, and the output of the last. With offloading, two buffers alternate.
  std::vector<Tensor> hidden;
  std::vector<Tensor> offloaded;     // With offloading, the inputs of all layers but the last.
  std::vector<LayerBuffers> layers;  // With recomputation, their saved buffers share memory too.
  LoraScratch lora;
  Tensor converted_weights;  // For linear layers whose weights are not stored in the activations' type.
  HeadActivations head;
  Tensor d_hidden;  // The gradient of the residual stream.
};

}  // namespace zrun
