#pragma once

#include "compute/arena.h"
#include "model/spec.h"

namespace zrun {

struct DecoderOptions {
  DType type = DType::f32;
  int64_t samples = 1;  // The most in a micro-batch, if each is of the longest.
  int64_t longest_sample = 1;
  bool recompute = false;  // Keep only each layer's input, and compute the rest again for the backward pass.
  DeviceKind device = DeviceKind::cpu;
  bool offloads_inputs = false;   // Keep the layers' inputs in pinned host memory.
  int64_t packed_samples = 0;     // The most shorter ones that may share that room.
  bool weighs_targets = false;    // Micro-batches may have target_weights.
  int64_t sampled_sequences = 0;  // The KV cache has room for this many of the longest.
};

// The tensor on a norm's far side from the residual stream or the attention, and the norm's statistic.
struct NormActivations {
  Tensor values;
  Tensor inverse_rms;
};

// What a layer's backward pass needs from its forward pass.
struct LayerActivations {
  NormActivations attention_norm;
  NormActivations query_norm;
  NormActivations key_norm;
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor attended;
  Tensor log_sums;
  Tensor middle;  // The residual stream between attention and MLP.
  NormActivations mlp_norm;
  Tensor gate;
  Tensor up;
  Tensor lows;  // A row for each adapter's low-rank activations. Absent with recomputation.
};

// Buffers that no layer needs once it is done.
struct LayerScratch {
  Tensor mlp_hidden;
  Tensor d_norm;  // The gradient of NormActivations::values.
  Tensor d_attended;
  Tensor d_q;
  Tensor d_k;
  Tensor d_v;
  Tensor d_q_sums;
  Tensor row_dots;
};

// Buffers that no adapter needs once it is done.
struct LoraScratch {
  Tensor sums;  // [tokens, rank] f32
  Tensor low;
  Tensor d_low;
  Tensor narrowed;  // A or B. Absent if the activations are fp32 too.
  Tensor dropped;   // The input after dropout, or its gradient.
};

// [tokens, kv_heads * head_size]. Without columns for a layer that has no attention.
struct LayerCache {
  Tensor keys;
  Tensor values;
};

// A MicroBatch or a SamplingStep on the device.
struct BatchBuffers {
  Tensor tokens;
  Tensor positions;
  Tensor sample_starts;
  Tensor target_rows;
  Tensor targets;
  Tensor target_weights;
  Tensor draws;
  Tensor cache_rows;
  std::optional<int64_t> first_cache_row;
};

struct HeadActivations {
  Tensor selected;  // The rows of the residual stream that have a target.
  NormActivations norm;
  int64_t chunk_rows = 0;
  Tensor logits;  // Of one chunk.
  Tensor d_logits;
  Tensor losses;
};

// How many of a micro-batch's tokens the head takes at once.
int64_t head_chunk_rows(const DecoderSpec& spec, DeviceKind device, int64_t tokens);

// Every buffer that a decoder computes in: flat, and sized for the largest micro-batch.
struct Activations {
  Activations(Arena& arena, const DecoderSpec& spec, const DecoderOptions& options);

  bool recompute;
  BatchBuffers batch;
  Tensor rope_table;
  std::vector<Tensor> hidden;  // The input of each layer, and the output of the last.
  // If there are any, the inputs of all layers but the last, and `hidden` then alternates between two
  // buffers.
  std::vector<Tensor> offloaded;
  std::vector<LayerActivations> layers;  // With recomputation, all are the same buffers.
  std::vector<LayerCache> caches;
  LayerScratch scratch;
  LoraScratch lora;
  HeadActivations head;
  Tensor d_hidden;
};

}  // namespace zrun
