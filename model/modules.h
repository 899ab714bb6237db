#pragma once

#include "model/activations.h"
#include "model/parameters.h"
#include "sharding/gradient_reducer.h"

namespace zrun {

// Linear maps and norms on the parameters of one borrowed unit. Inputs and outputs are [tokens, features].
struct Modules {
  Stream& stream;
  const ModelLayout& layout;
  float norm_epsilon;
  Tensor weights;
  GradientBuffer gradients;

  Tensor weight(int parameter) const { return layout.view(weights, parameter); }
  Tensor gradient(int parameter) const { return layout.view(gradients.values, parameter); }

  void linear(const LinearParameters& map, const Tensor& x, const Tensor& out,
              const Tensor& addend = {}) const {
    stream.run(op::Matmul{x, weight(map.weight), out, Transpose::b, addend});
    if (map.bias) stream.run(op::AddBias{weight(*map.bias), out});
  }

  void linear_input_gradient(const LinearParameters& map, const Tensor& d_out, const Tensor& d_x,
                             bool accumulate) const {
    stream.run(op::Matmul{d_out, weight(map.weight), d_x, Transpose::neither, accumulate ? d_x : Tensor{}});
  }

  void linear_weight_gradient(const LinearParameters& map, const Tensor& x, const Tensor& d_out) const {
    const Tensor d_weight = gradient(map.weight);
    stream.run(op::Matmul{d_out, x, d_weight, Transpose::a, gradients.accumulate ? d_weight : Tensor{}});
    if (map.bias) stream.run(op::SumColumns{d_out, gradient(*map.bias), gradients.accumulate});
  }

  void linear_backward(const LinearParameters& map, const Tensor& x, const Tensor& d_out, const Tensor& d_x,
                       bool accumulate) const {
    linear_weight_gradient(map, x, d_out);
    linear_input_gradient(map, d_out, d_x, accumulate);
  }

  void norm(int parameter, const Tensor& x, const Tensor& inverse_rms, const Tensor& out,
            const Tensor& addend = {}) const {
    stream.run(op::RmsNorm{grouped(x, parameter), weight(parameter), grouped(out, parameter), inverse_rms,
                           norm_epsilon, addend});
  }

  void norm_backward(int parameter, const Tensor& x, const Tensor& inverse_rms, const Tensor& d_out,
                     const Tensor& d_x, bool accumulate) const {
    stream.run(op::RmsNormBackward{grouped(x, parameter), weight(parameter), inverse_rms,
                                   grouped(d_out, parameter), grouped(d_x, parameter), gradient(parameter),
                                   accumulate, gradients.accumulate});
  }

  // A norm whose weight is shorter than a row, as one for each head is, takes the row in groups.
  Tensor grouped(const Tensor& rows, int parameter) const {
    const int64_t width = layout.parameters()[parameter].elements.size();
    return rows.shaped(rows.elements() / width, width);
  }
};

}  // namespace zrun
