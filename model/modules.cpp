#include "model/modules.h"

namespace zrun {
namespace {

Tensor in_groups(const Tensor& rows, const Tensor& weight) {
  return rows.shaped(rows.elements() / weight.columns, weight.columns);
}

// The weight's gradient (+)= d_out' x
void add_weight_gradient(const LayerContext& context, ParameterId id, const Tensor& d_out, const Tensor& x) {
  const Tensor sum = context.gradient(id);
  if (!sum) return;
  context.stream.run(op::Matmul{d_out, x, sum, Transpose::a, context.gradients.accumulate ? sum : Tensor{}});
}

// The weight in the activations' type. A converted one is valid until another linear layer runs.
Tensor matmul_weight(const LayerContext& context, const LinearLayer& linear, DType type) {
  const Tensor stored = context.weight(linear.weight);
  if (linear.trained_rows) linear.trained_rows->write_into(context, stored);
  if (stored.type == type) return stored;
  const Tensor cast = context.activations.cast_weight.shaped(stored.rows, stored.columns);
  if (std::exchange(context.cast_source, stored.data) != stored.data) {
    context.stream.run(is_quantized_weight(stored.type) ? Operation(op::Dequantize{stored, cast})
                                                        : op::Convert{stored, cast});
  }
  return cast;
}

Tensor column_of(const Tensor& matrix, int64_t index) {
  return matrix.block({0, matrix.rows}, {index, index + 1});
}
Tensor row_as_column(const Tensor& matrix, int64_t index) {
  return matrix.row_range({index, index + 1}).shaped(matrix.columns, 1);
}

// An adapter's computation on one micro-batch.
class AdapterPass {
 public:
  AdapterPass(const LayerContext& context, const LoraAdapter& adapter)
      : context_(context), stream_(context.stream), scratch_(context.activations.lora), adapter_(adapter) {
    double scale = adapter.scale;
    if (context.dropout_key) {
      constexpr double levels = DropoutMask::levels;
      mask_ = {mix64(extend_key(*context.dropout_key, adapter.a.index)),
               static_cast<uint32_t>(std::min(std::round(adapter.dropout * levels), levels - 1))};
      scale *= levels / (levels - mask_.dropped_levels);
    }
    scale_ = static_cast<float>(scale);
  }

  void forward(const Tensor& x, const Tensor& out) const {
    const Tensor hidden = project(dropped(x), adapter_.a, Transpose::b, hidden_buffer());
    stream_.run(op::Matmul{hidden, matrix(adapter_.b), out, Transpose::b, out});
  }

  // Leaves scratch.d_hidden for weight_gradients().
  void add_input_gradient(const Tensor& d_out, const Tensor& d_x) const {
    const Tensor d_hidden = project(d_out, adapter_.b, Transpose::neither, scratch_.d_hidden);
    if (mask_.dropped_levels == 0) {
      return stream_.run(op::Matmul{d_hidden, matrix(adapter_.a), d_x, Transpose::neither, d_x});
    }
    const Tensor d_dropped = scratch_.dropped.shaped(d_x.rows, d_x.columns);
    stream_.run(op::Matmul{d_hidden, matrix(adapter_.a), d_dropped});
    stream_.run(op::Scale{d_dropped, d_x, 1, d_x, mask_});
  }

  void weight_gradients(const Tensor& x, const Tensor& d_out) const {
    const Tensor input = dropped(x);
    const Tensor hidden = context_.buffers.lora_hidden
                              ? hidden_buffer().shaped(x.rows, adapter_.rank)
                              : project(input, adapter_.a, Transpose::b, scratch_.hidden);
    add_weight_gradient(context_, adapter_.b, d_out, hidden);
    add_weight_gradient(context_, adapter_.a, scratch_.d_hidden.shaped(x.rows, adapter_.rank), input);
  }

  void embed(const Tensor& out) const {
    stream_.run(op::Matmul{looked_up(), matrix(adapter_.b), out, Transpose::b, out});
  }

  void embedding_gradients(const Tensor& d_out, int64_t padding_token) const {
    add_weight_gradient(context_, adapter_.b, d_out, looked_up());
    const Tensor d_hidden = project(d_out, adapter_.b, Transpose::neither, scratch_.d_hidden);
    const Tensor d_a = context_.gradient(adapter_.a);
    if (!context_.gradients.accumulate) stream_.run(op::Zero{d_a});
    for (int64_t i = 0; i < adapter_.rank; ++i) {
      stream_.run(op::ScatterAddRows{column_of(d_hidden, i), context_.batch.tokens, row_as_column(d_a, i),
                                     padding_token});
    }
  }

 private:
  // Returns [tokens, rank]: the scaled column of an embedding's A for each token.
  Tensor looked_up() const {
    const Tensor sums = scratch_.sums.shaped(context_.tokens(), adapter_.rank);
    for (int64_t i = 0; i < adapter_.rank; ++i) {
      stream_.run(op::GatherRows{row_as_column(context_.weight(adapter_.a), i), context_.batch.tokens,
                                 column_of(sums, i)});
    }
    const Tensor hidden = scratch_.hidden.shaped(sums.rows, sums.columns);
    stream_.run(op::Scale{sums, hidden, scale_});
    return hidden;
  }

  Tensor hidden_buffer() const {
    const Tensor& saved = context_.buffers.lora_hidden;
    return saved ? saved.row_range(Range{0, 1}.shifted(adapter_.index_in_layer)) : scratch_.hidden;
  }

  // A or B in the activations' type, as under PyTorch's autocast. Valid until the next call.
  Tensor matrix(ParameterId id) const {
    const Tensor weight = context_.weight(id);
    if (!scratch_.cast_matrix) return weight;
    const Tensor cast = scratch_.cast_matrix.shaped(weight.rows, weight.columns);
    stream_.run(op::Convert{weight, cast});
    return cast;
  }

  Tensor dropped(const Tensor& x) const {
    if (mask_.dropped_levels == 0) return x;
    const Tensor out = scratch_.dropped.shaped(x.rows, x.columns);
    stream_.run(op::Scale{.in = x, .out = out, .mask = mask_});
    return out;
  }

  // Returns [tokens, rank]. The scale is applied in fp32, so that the result is rounded only once.
  Tensor project(const Tensor& rows, ParameterId id, Transpose transpose, const Tensor& buffer) const {
    const Tensor out = buffer.shaped(rows.rows, adapter_.rank);
    const Tensor sums = scratch_.sums.shaped(rows.rows, adapter_.rank);
    stream_.run(op::Matmul{rows, matrix(id), sums, transpose});
    stream_.run(op::Scale{sums, out, scale_});
    return out;
  }

  const LayerContext& context_;
  Stream& stream_;
  const LoraScratch& scratch_;
  const LoraAdapter& adapter_;
  DropoutMask mask_;
  float scale_ = 1;
};

}  // namespace

TrainedRows::TrainedRows(ParameterId trained, std::span<const int64_t> rows) : values(trained) {
  for (int32_t index = 0; index < std::ssize(rows); ++index) {
    const int64_t row = rows[index];
    if (runs.empty() || runs.back().in_matrix.end != row) runs.push_back({{index, index}, {row, row}});
    ++runs.back().own.end;
    ++runs.back().in_matrix.end;
    index_of_row[row] = index;
  }
}

void TrainedRows::write_into(const LayerContext& context, const Tensor& matrix) const {
  for (const Run& run : runs) {
    context.stream.run(
        op::Convert{context.weight(values).row_range(run.own), matrix.row_range(run.in_matrix)});
  }
}

void EmbeddingLayer::forward(const LayerContext& context, const Tensor& out) const {
  const Tensor table = context.weight(weight);
  if (trained_rows) trained_rows->write_into(context, table);
  context.stream.run(op::GatherRows{table, context.batch.tokens, out});
  if (adapter) AdapterPass(context, *adapter).embed(out);
  if (noise.alpha == 0 || !context.dropout_key) return;
  const int64_t length = noise.length > 0 ? noise.length : context.batch.longest_sample;
  const double bound = noise.alpha / std::sqrt(static_cast<double>(length * out.columns));
  // The adapters' dropout extends the key with their indices, which never reach this one.
  context.stream.run(
      op::AddNoise{out, static_cast<float>(bound), mix64(extend_key(*context.dropout_key, UINT64_MAX))});
}

void EmbeddingLayer::backward(const LayerContext& context, const Tensor& d_out, bool after_head) const {
  const auto scatter = [&](ParameterId id, const Tensor& indices, int64_t skipped_index) {
    const Tensor sum = context.gradient(id);
    if (!context.gradients.accumulate && !after_head) context.stream.run(op::Zero{sum});
    context.stream.run(op::ScatterAddRows{d_out, indices, sum, skipped_index});
  };
  if (!weight.frozen) scatter(weight, context.batch.tokens, padding_token);
  if (trained_rows) scatter(trained_rows->values, context.batch.trained_rows, -1);
  if (adapter) AdapterPass(context, *adapter).embedding_gradients(d_out, padding_token);
}

void LinearLayer::forward(const LayerContext& context, const Tensor& x, const Tensor& out,
                          const Tensor& addend) const {
  context.stream.run(op::Matmul{x, matmul_weight(context, *this, x.type), out, Transpose::b, addend});
  if (bias) context.stream.run(op::AddBias{context.weight(*bias), out});
  if (adapter) AdapterPass(context, *adapter).forward(x, out);
}

void LinearLayer::backward(const LayerContext& context, const Tensor& x, const Tensor& d_out,
                           const Tensor& d_x, bool accumulate_d_x) const {
  input_gradient(context, d_out, d_x, accumulate_d_x);
  weight_gradients(context, x, d_out);
}

void LinearLayer::input_gradient(const LayerContext& context, const Tensor& d_out, const Tensor& d_x,
                                 bool accumulate_d_x) const {
  context.stream.run(op::Matmul{d_out, matmul_weight(context, *this, d_out.type), d_x, Transpose::neither,
                                accumulate_d_x ? d_x : Tensor{}});
  if (adapter) AdapterPass(context, *adapter).add_input_gradient(d_out, d_x);
}

void LinearLayer::weight_gradients(const LayerContext& context, const Tensor& x, const Tensor& d_out) const {
  if (adapter) AdapterPass(context, *adapter).weight_gradients(x, d_out);
  add_weight_gradient(context, weight, d_out, x);
  if (trained_rows) {
    for (const TrainedRows::Run& run : trained_rows->runs) {
      const Tensor sum = context.gradient(trained_rows->values).row_range(run.own);
      context.stream.run(op::Matmul{d_out.block({0, d_out.rows}, run.in_matrix), x, sum, Transpose::a,
                                    context.gradients.accumulate ? sum : Tensor{}});
    }
  }
  if (bias && !bias->frozen) {
    context.stream.run(op::SumColumns{d_out, context.gradient(*bias), context.gradients.accumulate});
  }
}

// The backward pass has one matmul for the input's gradient, and one for the weight's unless it is frozen.
Flops LinearLayer::flops(int64_t tokens) const {
  const auto matmul = [&](int64_t weights) {
    return 2 * static_cast<double>(tokens) * static_cast<double>(weights);
  };
  const double base = matmul(in_features * out_features);
  const double lora = adapter ? matmul(adapter->rank * (in_features + out_features)) : 0;
  return {base + lora, ((weight.frozen ? 1 : 2) * base) + (2 * lora)};
}

void NormLayer::forward(const LayerContext& context, const Tensor& x, const Tensor& out,
                        const Tensor& addend) const {
  const Tensor gain = context.weight(weight);
  context.stream.run(op::RmsNorm{in_groups(x, gain), gain, in_groups(out, gain), context.flat(inverse_rms),
                                 epsilon, addend});
}

void NormLayer::backward(const LayerContext& context, const Tensor& x, const Tensor& d_out, const Tensor& d_x,
                         bool accumulate_d_x) const {
  const Tensor gain = context.weight(weight);
  context.stream.run(op::RmsNormBackward{
      in_groups(x, gain), gain, context.flat(inverse_rms), in_groups(d_out, gain), in_groups(d_x, gain),
      context.gradient(weight), accumulate_d_x, context.gradients.accumulate});
}

}  // namespace zrun
