#pragma once

#include "model/lora.h"

// The modules that blocks are made of. A module holds only ids, so one model serves any number of ranks; the
// tensors come from a LayerContext. Inputs and outputs are [tokens, features].
namespace zrun {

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
  std::optional<LoraAdapter> adapter;
  std::optional<TrainedRows> trained_rows;
};

// RMSNorm. If the weight is shorter than a row, as in a per-head norm, each group is normalized on its own,
// and the tensors must be contiguous.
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
