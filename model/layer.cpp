#include "model/layer.h"

namespace zrun {

Layer::Layer(const Modules& modules, const DecoderSpec& spec, const DecoderParameters& parameters,
             const Activations& activations, const BatchBuffers& batch, size_t index)
    : modules_(modules),
      spec_(spec.layers[index]),
      parameters_(parameters.layers[index]),
      kept_(activations.layers[index]),
      cache_(activations.caches[index]),
      scratch_(activations.scratch),
      batch_(batch),
      rope_table_(activations.rope_table),
      input_(rows_of(activations.hidden[index], spec.width)),
      output_(rows_of(activations.hidden[index + 1], spec.width)) {}

Tensor Layer::middle() const {
  return spec_.attention == Sublayer::none ? input_ : rows_of(kept_.middle, input_.columns);
}

void Layer::forward_into(const Tensor& out) const {
  if (spec_.attention != Sublayer::none) {
    sublayer(&Layer::attention, parameters_.attention_norm, kept_.attention_norm, input_, middle());
  }
  if (spec_.mlp != Sublayer::none) {
    sublayer(&Layer::mlp, parameters_.mlp_norm, kept_.mlp_norm, middle(), out);
  } else if (out) {
    modules_.stream.run(op::Copy{middle(), out});
  }
}

void Layer::backward(const Tensor& d_hidden) const {
  if (spec_.mlp != Sublayer::none) {
    sublayer_backward(&Layer::mlp_backward, parameters_.mlp_norm, kept_.mlp_norm, middle(), d_hidden);
  }
  if (spec_.attention != Sublayer::none) {
    sublayer_backward(&Layer::attention_backward, parameters_.attention_norm, kept_.attention_norm, input_,
                      d_hidden);
  }
}

// out = x + branch(norm(x)), or x + norm(branch(x))
void Layer::sublayer(Branch branch, int norm, const NormActivations& kept, const Tensor& x,
                     const Tensor& out) const {
  const Tensor between = rows_of(kept.values, x.columns);
  if (spec_.norm_placement == NormPlacement::before_sublayers) {
    modules_.norm(norm, x, kept.inverse_rms, between);
    (this->*branch)(between, out, x);
  } else {
    (this->*branch)(x, between, {});
    modules_.norm(norm, between, kept.inverse_rms, out ? out : rows_of(scratch_.d_norm, x.columns), x);
  }
}

void Layer::sublayer_backward(BranchBackward branch, int norm, const NormActivations& kept, const Tensor& x,
                              const Tensor& d_hidden) const {
  const Tensor between = rows_of(kept.values, x.columns);
  const Tensor d_between = rows_of(scratch_.d_norm, x.columns);
  if (spec_.norm_placement == NormPlacement::before_sublayers) {
    (this->*branch)(between, d_hidden, d_between, false);
    modules_.norm_backward(norm, x, kept.inverse_rms, d_between, d_hidden, true);
  } else {
    modules_.norm_backward(norm, between, kept.inverse_rms, d_hidden, d_between, false);
    (this->*branch)(x, d_between, d_hidden, true);
  }
}

op::Attention Layer::attention_operation() const {
  const int64_t head_size = rope_table_.columns;
  return {.q = rows_of(kept_.q, spec_.heads * head_size),
          .k = rows_of(kept_.k, spec_.kv_heads * head_size),
          .v = rows_of(kept_.v, spec_.kv_heads * head_size),
          .out = rows_of(kept_.attended, spec_.heads * head_size),
          .log_sums = kept_.log_sums.shaped(spec_.heads, batch_.tokens.columns),
          .sample_starts = batch_.sample_starts,
          .head_size = head_size,
          .window = spec_.window};
}

// A step of sampling either has prompts, which fill the cache, or single tokens, which read it.
void Layer::attend_with_cache(const op::Attention& attend) const {
  Stream& stream = modules_.stream;
  if (batch_.cache_rows) {
    return stream.run(op::CachedAttention{attend.q, attend.k, attend.v, attend.out, cache_.keys,
                                          cache_.values, batch_.cache_rows, attend.head_size, attend.window});
  }
  stream.run(attend);
  if (!batch_.first_cache_row) return;
  const Range rows = Range{0, attend.k.rows}.shifted(*batch_.first_cache_row);
  stream.run(op::Copy{attend.k, cache_.keys.row_range(rows)});
  stream.run(op::Copy{attend.v, cache_.values.row_range(rows)});
}

void Layer::project_and_rotate(const LinearParameters& map, std::optional<int> norm,
                               const NormActivations& kept, const Tensor& x, const Tensor& out) const {
  const Tensor projected = norm ? rows_of(kept.values, out.columns) : out;
  modules_.linear(map, x, projected);
  if (norm) modules_.norm(*norm, projected, kept.inverse_rms, out);
  modules_.stream.run(op::Rope{out, batch_.positions, rope_table_});
}

// Takes a gradient back, in place, to the output of its projection.
void Layer::unrotate(std::optional<int> norm, const NormActivations& kept, const Tensor& gradient) const {
  modules_.stream.run(
      op::Rope{.x = gradient, .positions = batch_.positions, .table = rope_table_, .inverse = true});
  if (!norm) return;
  modules_.norm_backward(*norm, rows_of(kept.values, gradient.columns), kept.inverse_rms, gradient, gradient,
                         false);
}

void Layer::attention(const Tensor& x, const Tensor& out, const Tensor& addend) const {
  if (spec_.attention == Sublayer::linear) return modules_.linear(parameters_.output, x, out, addend);
  const op::Attention attend = attention_operation();
  project_and_rotate(parameters_.query, parameters_.query_norm, kept_.query_norm, x, attend.q);
  project_and_rotate(parameters_.key, parameters_.key_norm, kept_.key_norm, x, attend.k);
  modules_.linear(parameters_.value, x, attend.v);
  attend_with_cache(attend);
  modules_.linear(parameters_.output, attend.out, out, addend);
}

void Layer::attention_backward(const Tensor& x, const Tensor& d_out, const Tensor& d_x,
                               bool accumulate) const {
  if (spec_.attention == Sublayer::linear) {
    return modules_.linear_backward(parameters_.output, x, d_out, d_x, accumulate);
  }
  const op::Attention attend = attention_operation();
  const op::AttentionBackward back{.forward = attend,
                                   .d_out = rows_of(scratch_.d_attended, attend.q.columns),
                                   .d_q = rows_of(scratch_.d_q, attend.q.columns),
                                   .d_k = rows_of(scratch_.d_k, attend.k.columns),
                                   .d_v = rows_of(scratch_.d_v, attend.k.columns),
                                   .d_q_sums = rows_of(scratch_.d_q_sums, attend.q.columns),
                                   .row_dots = scratch_.row_dots.shaped(spec_.heads, x.rows)};
  modules_.linear_backward(parameters_.output, attend.out, d_out, back.d_out, false);
  modules_.stream.run(back);
  unrotate(parameters_.query_norm, kept_.query_norm, back.d_q);
  unrotate(parameters_.key_norm, kept_.key_norm, back.d_k);
  modules_.linear_backward(parameters_.query, x, back.d_q, d_x, accumulate);
  modules_.linear_backward(parameters_.key, x, back.d_k, d_x, true);
  modules_.linear_backward(parameters_.value, x, back.d_v, d_x, true);
}

void Layer::mlp(const Tensor& x, const Tensor& out, const Tensor& addend) const {
  if (spec_.mlp == Sublayer::linear) {
    if (out) modules_.linear(parameters_.down, x, out, addend);
    return;
  }
  const op::SwiGlu activate{rows_of(kept_.gate, spec_.mlp_width), rows_of(kept_.up, spec_.mlp_width),
                            rows_of(scratch_.mlp_hidden, spec_.mlp_width)};
  modules_.linear(parameters_.gate, x, activate.gate);
  modules_.linear(parameters_.up, x, activate.up);
  if (!out) return;
  modules_.stream.run(activate);
  modules_.linear(parameters_.down, activate.out, out, addend);
}

void Layer::mlp_backward(const Tensor& x, const Tensor& d_out, const Tensor& d_x, bool accumulate) const {
  if (spec_.mlp == Sublayer::linear) {
    return modules_.linear_backward(parameters_.down, x, d_out, d_x, accumulate);
  }
  const Tensor gate = rows_of(kept_.gate, spec_.mlp_width);
  const Tensor up = rows_of(kept_.up, spec_.mlp_width);
  const Tensor hidden = rows_of(scratch_.mlp_hidden, spec_.mlp_width);
  modules_.linear_input_gradient(parameters_.down, d_out, hidden, false);
  modules_.stream.run(op::SwiGluBackward{gate, up, hidden});  // gate and up now hold their gradients.
  modules_.linear_weight_gradient(parameters_.down, hidden, d_out);
  modules_.linear_backward(parameters_.gate, x, gate, d_x, accumulate);
  modules_.linear_backward(parameters_.up, x, up, d_x, true);
}

}  // namespace zrun
