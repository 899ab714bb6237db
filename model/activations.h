#pragma once

#include "compute/arena.h"
#include "model/spec.h"

namespace zrun {

struct DecoderParameters;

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
};

enum class Lifetime {
  saved,    // From a layer's forward pass to its backward pass.
  scratch,  // Within one pass of a layer. All layers share this memory.
  cache,    // Across sampling steps. It has a row for each cached token.
};

enum class BufferType {
  activation,  // DecoderOptions::type
  f32,
  cpu_accumulator,  // fp32 sums for a bf16 result. Empty in fp32, and on a GPU, which uses registers.
};

// A [tokens, columns] buffer that a block has asked the ModelBuilder for.
struct BufferId {
  Lifetime lifetime = Lifetime::saved;
  BufferType type = BufferType::activation;
  int64_t columns = 0;
  size_t index = 0;  // Among the layer's buffers.
};

// The memory behind one layer's BufferIds.
struct LayerBuffers {
  std::vector<Tensor> by_index;
  Tensor lora_hidden;  // A row for each adapter's scale * A(x). Absent with recomputation.
};

// Shared by all adapters.
struct LoraScratch {
  Tensor sums;  // [tokens, rank] f32
  Tensor hidden;
  Tensor d_hidden;
  Tensor cast_matrix;  // A or B in the activations' type. Absent if that is fp32.
  Tensor dropped;      // The input after dropout, or its gradient.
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

struct HeadActivations {
  LayerBuffers buffers;
  Tensor selected;  // The rows of the residual stream that have a target.
  Tensor normed;
  int64_t chunk_rows = 0;
  Tensor logits;  // Of one chunk.
  Tensor d_logits;
  Tensor losses;
};

// How many of a micro-batch's tokens the head takes at once.
int64_t head_chunk_rows(const DecoderSpec& spec, DeviceKind device, int64_t tokens);

// Every buffer that a decoder computes in. They are flat, and sized for the largest micro-batch.
struct Activations {
  Activations(Arena& arena, const DecoderSpec& spec, const DecoderParameters& parameters,
              const DecoderOptions& options);

  bool recompute;
  BatchBuffers batch;
  std::vector<Tensor> rope_tables;  // As DecoderParameters::rope_tables.
  // The input of each layer, and the output of the last. With offloading, two buffers alternate.
  std::vector<Tensor> hidden;
  std::vector<Tensor> offloaded;     // With offloading, the inputs of all layers but the last.
  std::vector<LayerBuffers> layers;  // With recomputation, their saved buffers share memory too.
  LoraScratch lora;
  Tensor cast_weight;  // One linear layer's weight in the activations' type, if it is stored in another.
  HeadActivations head;
  Tensor d_hidden;  // The gradient of the residual stream.
  Tensor d_branch;  // A gradient between a norm and a body, or between the final norm and the head.
};

}  // namespace zrun
