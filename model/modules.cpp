#include "model/modules.h"

namespace zrun {
namespace {

Tensor in_groups(const Tensor& rows, const Tensor& weight) {
  return rows.columns == weight.columns ? rows
                                        : rows.shaped(rows.elements() / weight.columns, weight.columns);
}

Tensor as_vector(const Tensor& matrix) { return matrix.shaped(1, matrix.elements()); }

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
  if (adapter) add_adapted_embedding(context, *adapter, out);
  if (noise.alpha == 0 || !context.dropout_key) return;
  const int64_t length = noise.length > 0 ? noise.length : context.batch.longest_sample;
  const double bound = noise.alpha / std::sqrt(static_cast<double>(length * out.columns));
  // The adapters' dropout extends the key with their mask numbers, which never reach this one.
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
  if (adapter) write_embedding_adapter_gradients(context, *adapter, d_out, padding_token);
}

void NormLayer::forward(const LayerContext& context, const Tensor& x, const Tensor& out,
                        const Tensor& addend) const {
  const Tensor gain = context.weight(weight);
  context.stream.run(op::RmsNorm{in_groups(x, gain), gain, in_groups(out, gain),
                                 as_vector(context[inverse_rms]), epsilon, addend});
}

void NormLayer::backward(const LayerContext& context, const Tensor& x, const Tensor& d_out, const Tensor& d_x,
                         bool accumulate_d_x) const {
  const Tensor gain = context.weight(weight);
  context.stream.run(op::RmsNormBackward{
      in_groups(x, gain), gain, as_vector(context[inverse_rms]), in_groups(d_out, gain), in_groups(d_x, gain),
      context.gradient(weight), accumulate_d_x, context.gradients.accumulate});
}

}  // namespace zrun
