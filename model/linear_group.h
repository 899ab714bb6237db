#pragma once

#include "model/modules.h"

namespace zrun {

// Of matmuls and attention only. A multiply-add counts as two.
struct Flops {
  double forward = 0;
  double backward = 0;

  Flops operator+(const Flops& other) const { return {forward + other.forward, backward + other.backward}; }
};

// The parameters of a linear layer, which a LinearGroup computes.
struct LinearLayer {
  std::string name;
  int64_t in_features = 0;
  int64_t out_features = 0;
  ParameterId weight;
  std::optional<ParameterId> bias;
  std::optional<LoraAdapter> adapter;
  std::optional<TrainedRows> trained_rows;
};

// One or more linear layers that read the same input, and whose outputs lie side by side.
class LinearGroup {
 public:
  // Layers that share a matmul, because their weights lie back to back, and so do their biases. A layer that
  // is frozen or quantized when its neighbor is not lies in another segment, and so starts a new run.
  struct Run {
    ParameterStack weight;
    std::optional<ParameterStack> bias;
    Range outputs;
  };

  // `take_hidden` returns a kept buffer with that many columns. It is called only if a layer has an adapter.
  LinearGroup(const ModelLayout& layout, std::span<const LinearLayer> layers,
              const std::function<BufferId(int64_t)>& take_hidden);

  // out = x W' + bias + adapter(x) + addend
  void forward(const LayerContext& context, const Tensor& x, const Tensor& out,
               const Tensor& addend = {}) const;
  void backward(const LayerContext& context, const Tensor& x, const Tensor& d_out, const Tensor& d_x,
                bool accumulate_d_x) const;
  // The two halves of backward(). Call them in this order, with no other group between them, because the
  // adapters pass a value from one to the other in shared scratch memory.
  void input_gradient(const LayerContext& context, const Tensor& d_out, const Tensor& d_x,
                      bool accumulate_d_x) const;
  // The caller has already written the bias's gradient for the first `summed_outputs` columns.
  void weight_gradients(const LayerContext& context, const Tensor& x, const Tensor& d_out,
                        int64_t summed_outputs = 0) const;
  // The gradient of the biases of the first `outputs` columns. Absent unless they are one trained vector.
  Tensor bias_gradient(const LayerContext& context, int64_t outputs) const;
  Flops flops(int64_t tokens) const;

  int64_t in_features() const { return runs_.front().weight.columns; }
  int64_t out_features() const { return runs_.back().outputs.end; }
  const std::vector<Run>& runs() const { return runs_; }
  const std::optional<AdapterGroup>& adapters() const { return adapters_; }

 private:
  // In the activations' type, and valid until the next call.
  Tensor matmul_weight(const LayerContext& context, const Run& run) const;

  std::vector<Run> runs_;
  std::optional<AdapterGroup> adapters_;
  bool adapts_all_ = false;
  std::optional<TrainedRows> trained_rows_;
};

}  // namespace zrun
