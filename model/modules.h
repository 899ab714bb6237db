#pragma once

#include "model/activations.h"
#include "model/parameters.h"
#include "sharding/engine.h"

namespace zrun {

// Linear maps and norms on the parameters of one borrowed unit. Inputs and outputs are [tokens, features].
struct Modules {
  Stream& stream;
  const DecoderSpec& spec;
  const DecoderParameters& parameters;
  const LoraScratch& scratch;
  UnitWeights weights;
  std::optional<uint64_t> dropout_key;  // Of the micro-batch; none in an evaluation.
  Tensor kept_lows;                     // LayerActivations::lows
  GradientBuffer gradients;

  Tensor weight(int parameter) const;

  void linear(const LinearParameters& map, const Tensor& x, const Tensor& out,
              const Tensor& addend = {}) const;

  // The two halves of linear_backward, in this order and with no other linear map between them.
  void linear_input_gradient(const LinearParameters& map, const Tensor& d_out, const Tensor& d_x,
                             bool accumulate) const;
  void linear_weight_gradient(const LinearParameters& map, const Tensor& x, const Tensor& d_out) const;
  void linear_backward(const LinearParameters& map, const Tensor& x, const Tensor& d_out, const Tensor& d_x,
                       bool accumulate) const;

  void norm(int parameter, const Tensor& x, const Tensor& inverse_rms, const Tensor& out,
            const Tensor& addend = {}) const;
  void norm_backward(int parameter, const Tensor& x, const Tensor& inverse_rms, const Tensor& d_out,
                     const Tensor& d_x, bool accumulate) const;
};

}  // namespace zrun
