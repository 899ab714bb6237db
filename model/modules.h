#pragma once

#include "model/activations.h"
#include "sharding/engine.h"

// The modules that blocks are made of. A module holds only ids, so one model serves any number of ranks; the
// tensors come from a LayerContext. Inputs and outputs are [tokens, features].
namespace zrun {

// The weights, gradients and buffers of one layer, for one micro-batch.
struct LayerContext {
  Stream& stream;
  const ModelLayout& layout;
  const Activations& activations;
  const LayerBuffers& buffers;
  const BatchBuffers& batch;
  UnitWeights weights;
  std::optional<uint64_t> dropout_key;  // Absent unless the pass trains.
  GradientBuffer gradients;
  mutable const std::byte* cast_source = nullptr;  // The weight that Activations::cast_weight holds.

  int64_t tokens() const { return batch.tokens.columns; }
  Tensor weight(ParameterId id) const { return layout.view(weights[layout.parameter(id).segment], id); }
  // Absent if the parameter is frozen.
  Tensor gradient(ParameterId id) const { return id.frozen ? Tensor{} : layout.view(gradients.values, id); }
  const Tensor& flat(const BufferId& id) const { return buffers.by_index[id.index]; }
  Tensor operator[](const BufferId& id) const { return flat(id).shaped(tokens(), id.columns); }
};

// Of matmuls and attention only. A multiply-add counts as two.
struct Flops {
  double forward = 0;
  double backward = 0;

  Flops operator+(const Flops& other) const { return {forward + other.forward, backward + other.backward}; }
};

// Adds scale * B(A(dropout(x))) to a linear layer's output.
struct LoraAdapter {
  ParameterId a;  // [rank, in]
  ParameterId b;  // [out, rank]
  int64_t rank = 0;
  double scale = 1;
  double dropout = 0;
  int64_t index_in_layer = 0;
};

// Trained replacements for some rows of a frozen [vocabulary, hidden_size] matrix.
struct TrainedRows {
  struct Run {
    Range own;
    Range in_matrix;
  };

  TrainedRows(ParameterId trained, std::span<const int64_t> rows);

  // Overwrites those rows of the borrowed matrix, whose frozen values nothing reads.
  void write_into(const LayerContext& context, const Tensor& matrix) const;

  ParameterId values;
  std::vector<Run> runs;  // Consecutive rows share their operations.
  std::map<int64_t, int32_t> index_of_row;
};

struct EmbeddingLayer {
  void forward(const LayerContext& context, const Tensor& out) const;
  // It reads weights only if it has an adapter. `after_head` says that a tied head has already written the
  // gradients that the two share.
  void backward(const LayerContext& context, const Tensor& d_out, bool after_head) const;

  std::string name;
  ParameterId weight;
  int64_t padding_token = -1;
  EmbeddingNoise noise;
  std::optional<LoraAdapter> adapter;  // As in PEFT, A is [rank, vocabulary], and there is no dropout.
  std::optional<TrainedRows> trained_rows;
};

struct LinearLayer {
  // out = x W' + bias + adapter(x) + addend
  void forward(const LayerContext& context, const Tensor& x, const Tensor& out,
               const Tensor& addend = {}) const;
  void backward(const LayerContext& context, const Tensor& x, const Tensor& d_out, const Tensor& d_x,
                bool accumulate_d_x) const;
  // The two halves of backward(). Call them in this order, with no other linear layer between them, because
  // the adapter passes a value from one to the other in shared scratch memory.
  void input_gradient(const LayerContext& context, const Tensor& d_out, const Tensor& d_x,
                      bool accumulate_d_x) const;
  void weight_gradients(const LayerContext& context, const Tensor& x, const Tensor& d_out) const;
  Flops flops(int64_t tokens) const;

  std::string name;
  int64_t in_features = 0;
  int64_t out_features = 0;
  ParameterId weight;
  std::optional<ParameterId> bias;
  std::optional<LoraAdapter> adapter;
  std::optional<TrainedRows> trained_rows;
};

// RMSNorm. If the weight is shorter than a row, as in a per-head norm, each group is normalized on its own.
struct NormLayer {
  void forward(const LayerContext& context, const Tensor& x, const Tensor& out,
               const Tensor& addend = {}) const;
  void backward(const LayerContext& context, const Tensor& x, const Tensor& d_out, const Tensor& d_x,
                bool accumulate_d_x) const;

  ParameterId weight;
  float epsilon = 0;
  BufferId inverse_rms;
};

}  // namespace zrun
