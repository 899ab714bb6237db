#include "model/modules.h"

namespace zrun {
namespace {

// A norm whose weight is shorter than a row, as one for each head is, takes the row in groups.
Tensor in_groups(const Tensor& rows, const Tensor& weight) {
  return rows.shaped(rows.elements() / weight.columns, weight.columns);
}

Tensor gradient_of(const Modules& modules, int parameter) {
  return modules.parameters.layout.view(modules.gradients.values, parameter);
}

// The gradient (+)= d_out' x
void add_outer_products(const Modules& modules, int parameter, const Tensor& d_out, const Tensor& x) {
  const Tensor sum = gradient_of(modules, parameter);
  modules.stream.run(op::Matmul{d_out, x, sum, Transpose::a, modules.gradients.accumulate ? sum : Tensor{}});
}

// What LoRA adds to a linear map: scale * dropout(x) A' B'.
class Adapter {
 public:
  Adapter(const Modules& modules, LoraParameters indices)
      : modules_(modules), stream_(modules.stream), scratch_(modules.scratch), indices_(indices) {
    const LoraSpec& lora =
        *modules.spec.lora;  // NOLINT(bugprone-unchecked-optional-access): it has adapters.
    rank_ = lora.rank;
    double scale = lora.scale;
    if (modules.dropout_key) {
      constexpr double levels = DropoutMask::levels;
      mask_ = {mix64(extend_key(*modules.dropout_key, indices.a)),
               static_cast<uint32_t>(std::min(std::round(lora.dropout * levels), levels - 1))};
      scale *= levels / (levels - mask_.dropped_levels);
    }
    scale_ = static_cast<float>(scale);
  }

  void forward(const Tensor& x, const Tensor& out) const {
    const Tensor low = project(dropped(x), indices_.a, Transpose::b, low_buffer());
    stream_.run(op::Matmul{low, matrix(indices_.b), out, Transpose::b, out});
  }

  // Leaves scratch.d_low for weight_gradients().
  void add_input_gradient(const Tensor& d_out, const Tensor& d_x) const {
    const Tensor d_low = project(d_out, indices_.b, Transpose::neither, scratch_.d_low);
    if (mask_.dropped_levels == 0) {
      return stream_.run(op::Matmul{d_low, matrix(indices_.a), d_x, Transpose::neither, d_x});
    }
    const Tensor d_dropped = scratch_.dropped.shaped(d_x.rows, d_x.columns);
    stream_.run(op::Matmul{d_low, matrix(indices_.a), d_dropped});
    stream_.run(op::Scale{d_dropped, d_x, 1, d_x, mask_});
  }

  void weight_gradients(const Tensor& x, const Tensor& d_out) const {
    const Tensor input = dropped(x);
    const Tensor low = modules_.kept_lows ? low_buffer().shaped(x.rows, rank_)
                                          : project(input, indices_.a, Transpose::b, scratch_.low);
    add_outer_products(modules_, indices_.b, d_out, low);
    add_outer_products(modules_, indices_.a, scratch_.d_low.shaped(low.rows, low.columns), input);
  }

 private:
  Tensor low_buffer() const {
    if (!modules_.kept_lows) return scratch_.low;
    const ModelLayout& layout = modules_.parameters.layout;
    const int64_t place =
        (indices_.a - layout.units()[layout.parameters()[indices_.a].unit].parameters.begin) / 2;
    return modules_.kept_lows.row_range({place, place + 1});
  }

  // In the activations' type, as under PyTorch's autocast, and valid until the next call.
  Tensor matrix(int parameter) const {
    const Tensor own = modules_.parameters.layout.view(modules_.weights.trained, parameter);
    if (!scratch_.narrowed) return own;
    const Tensor narrowed = scratch_.narrowed.shaped(own.rows, own.columns);
    stream_.run(op::Convert{own, narrowed});
    return narrowed;
  }

  Tensor dropped(const Tensor& x) const {
    if (mask_.dropped_levels == 0) return x;
    const Tensor out = scratch_.dropped.shaped(x.rows, x.columns);
    stream_.run(op::Scale{.in = x, .out = out, .mask = mask_});
    return out;
  }

  // [tokens, rank], scaled before it is rounded.
  Tensor project(const Tensor& rows, int parameter, Transpose transpose, const Tensor& buffer) const {
    const Tensor factor = matrix(parameter);
    const Tensor out = buffer.shaped(rows.rows, transpose == Transpose::b ? factor.rows : factor.columns);
    const Tensor sums = scratch_.sums.shaped(out.rows, out.columns);
    stream_.run(op::Matmul{rows, factor, sums, transpose});
    stream_.run(op::Scale{sums, out, scale_});
    return out;
  }

  const Modules& modules_;
  Stream& stream_;
  const LoraScratch& scratch_;
  LoraParameters indices_;
  int64_t rank_ = 0;
  DropoutMask mask_;
  float scale_ = 1;
};

}  // namespace

Tensor Modules::weight(int parameter) const {
  return parameters.model_layout().view(parameters.base ? weights.base : weights.trained, parameter);
}

void Modules::linear(const LinearParameters& map, const Tensor& x, const Tensor& out,
                     const Tensor& addend) const {
  stream.run(op::Matmul{x, weight(map.weight), out, Transpose::b, addend});
  if (map.bias) stream.run(op::AddBias{weight(*map.bias), out});
  if (map.lora) Adapter(*this, *map.lora).forward(x, out);
}

void Modules::linear_input_gradient(const LinearParameters& map, const Tensor& d_out, const Tensor& d_x,
                                    bool accumulate) const {
  stream.run(op::Matmul{d_out, weight(map.weight), d_x, Transpose::neither, accumulate ? d_x : Tensor{}});
  if (map.lora) Adapter(*this, *map.lora).add_input_gradient(d_out, d_x);
}

void Modules::linear_weight_gradient(const LinearParameters& map, const Tensor& x,
                                     const Tensor& d_out) const {
  if (map.lora) Adapter(*this, *map.lora).weight_gradients(x, d_out);
  if (parameters.base) return;
  add_outer_products(*this, map.weight, d_out, x);
  if (map.bias) stream.run(op::SumColumns{d_out, gradient_of(*this, *map.bias), gradients.accumulate});
}

void Modules::linear_backward(const LinearParameters& map, const Tensor& x, const Tensor& d_out,
                              const Tensor& d_x, bool accumulate) const {
  linear_input_gradient(map, d_out, d_x, accumulate);
  linear_weight_gradient(map, x, d_out);
}

void Modules::norm(int parameter, const Tensor& x, const Tensor& inverse_rms, const Tensor& out,
                   const Tensor& addend) const {
  const Tensor scales = weight(parameter);
  stream.run(op::RmsNorm{in_groups(x, scales), scales, in_groups(out, scales), inverse_rms, spec.norm_epsilon,
                         addend});
}

void Modules::norm_backward(int parameter, const Tensor& x, const Tensor& inverse_rms, const Tensor& d_out,
                            const Tensor& d_x, bool accumulate) const {
  const Tensor scales = weight(parameter);
  stream.run(op::RmsNormBackward{
      in_groups(x, scales), scales, inverse_rms, in_groups(d_out, scales), in_groups(d_x, scales),
      parameters.base ? Tensor{} : gradient_of(*this, parameter), accumulate, gradients.accumulate});
}

}  // namespace zrun
