#include "model/lora.h"

namespace zrun {
namespace {

uint32_t dropped_levels(const LayerContext& context, const LoraAdapter& adapter) {
  constexpr double levels = DropoutMask::levels;
  if (!context.dropout_key) return 0;
  return static_cast<uint32_t>(std::min(std::round(adapter.dropout * levels), levels - 1));
}

// Valid until the next call.
Tensor after_dropout(const LayerContext& context, const Tensor& x, const DropoutMask& mask) {
  if (mask.dropped_levels == 0) return x;
  const Tensor out = context.activations.lora.dropped.shaped(x.rows, x.columns);
  context.stream.run(op::Scale{.in = x, .out = out, .mask = mask});
  return out;
}

Tensor b_of(const LayerContext& context, const LoraAdapter& adapter) {
  return context.adapter_weight({context.layout, adapter.b});
}

Tensor row_as_column(const Tensor& matrix, int64_t index) {
  return matrix.row_range({index, index + 1}).shaped(matrix.columns, 1);
}

// Returns [tokens, rank]: the scaled column of an embedding's A for each token.
Tensor looked_up(const LayerContext& context, const LoraAdapter& adapter) {
  const LoraScratch& scratch = context.activations.lora;
  const Tensor sums = scratch.sums.shaped(context.rows.size(), adapter.rank);
  for (int64_t i = 0; i < adapter.rank; ++i) {
    context.stream.run(op::GatherRows{row_as_column(context.weight(adapter.a), i), context.batch.tokens,
                                      columns_of(sums, {i, i + 1})});
  }
  const Tensor hidden = scratch.hidden.shaped(sums.rows, sums.columns);
  context.stream.run(op::Scale{sums, hidden, static_cast<float>(adapter.scale)});
  return hidden;
}

}  // namespace

AdapterGroup::AdapterGroup(const ModelLayout& layout, std::vector<Member> members, BufferId kept_hidden)
    : members_(std::move(members)), kept_hidden_(kept_hidden) {
  for (const Member& member : members_) {
    if (!stacked_.empty() && stacked_.back().a.try_append(layout, member.adapter.a)) {
      stacked_.back().ranks.end = member.ranks.end;
    } else {
      stacked_.push_back({ParameterStack(layout, member.adapter.a), member.ranks});
    }
  }
}

std::vector<AdapterGroup::Projection> AdapterGroup::projections(const LayerContext& context) const {
  const uint32_t levels = dropped_levels(context, members_.front().adapter);
  if (levels == 0) return stacked_;
  std::vector<Projection> separate;
  for (const auto& [adapter, outputs, ranks] : members_) {
    const uint64_t key = mix64(extend_key(context.dropout_key.value_or(0), adapter.mask_number));
    separate.push_back({ParameterStack(context.layout, adapter.a), ranks, {key, levels, context.rows.begin}});
  }
  return separate;
}

float AdapterGroup::scale(const LayerContext& context) const {
  constexpr double levels = DropoutMask::levels;
  const LoraAdapter& adapter = members_.front().adapter;
  return static_cast<float>(adapter.scale * (levels / (levels - dropped_levels(context, adapter))));
}

Tensor AdapterGroup::hidden(const LayerContext& context) const {
  return keeps_hidden(context) ? context[kept_hidden_]
                               : context.activations.lora.hidden.shaped(context.rows.size(), ranks());
}

Tensor AdapterGroup::d_hidden(const LayerContext& context) const {
  return context.activations.lora.d_hidden.shaped(context.rows.size(), ranks());
}

void AdapterGroup::project(const LayerContext& context, const Projection& projection,
                           const Tensor& input) const {
  context.stream.run(op::Matmul{.a = input,
                                .b = context.adapter_weight(projection.a),
                                .out = columns_of(hidden(context), projection.ranks),
                                .transpose = Transpose::b,
                                .alpha = scale(context)});
}

void AdapterGroup::forward(const LayerContext& context, const Tensor& x, const Tensor& out,
                           const Tensor& addend) const {
  if (!context.is_recomputing || !keeps_hidden(context)) {
    for (const Projection& projection : projections(context)) {
      project(context, projection, after_dropout(context, x, projection.mask));
    }
  }
  for (const auto& [adapter, outputs, ranks] : members_) {
    context.stream.run(op::Matmul{columns_of(hidden(context), ranks), b_of(context, adapter),
                                  columns_of(out, outputs), Transpose::b, columns_of(addend, outputs)});
  }
}

void AdapterGroup::input_gradient(const LayerContext& context, const Tensor& d_out, const Tensor& d_x,
                                  bool accumulate_d_x) const {
  for (const auto& [adapter, outputs, ranks] : members_) {
    context.stream.run(op::Matmul{.a = columns_of(d_out, outputs),
                                  .b = b_of(context, adapter),
                                  .out = columns_of(d_hidden(context), ranks),
                                  .alpha = scale(context)});
  }
  Tensor addend = accumulate_d_x ? d_x : Tensor{};
  for (const auto& [a, ranks, mask] : projections(context)) {
    const Tensor own = columns_of(d_hidden(context), ranks);
    if (mask.dropped_levels == 0) {
      context.stream.run(op::Matmul{own, context.adapter_weight(a), d_x, Transpose::neither, addend});
    } else {
      const Tensor d_dropped = context.activations.lora.dropped.shaped(d_x.rows, d_x.columns);
      context.stream.run(op::Matmul{own, context.adapter_weight(a), d_dropped});
      context.stream.run(op::Scale{d_dropped, d_x, 1, addend, mask});
    }
    addend = d_x;
  }
}

void AdapterGroup::weight_gradients(const LayerContext& context, const Tensor& x, const Tensor& d_out) const {
  for (const Projection& projection : projections(context)) {
    const Tensor input = after_dropout(context, x, projection.mask);
    if (!keeps_hidden(context)) project(context, projection, input);
    context.add_weight_gradient(projection.a, columns_of(d_hidden(context), projection.ranks), input);
  }
  for (const auto& [adapter, outputs, ranks] : members_) {
    context.add_weight_gradient({context.layout, adapter.b}, columns_of(d_out, outputs),
                                columns_of(hidden(context), ranks));
  }
}

void add_adapted_embedding(const LayerContext& context, const LoraAdapter& adapter, const Tensor& out) {
  context.stream.run(op::Matmul{looked_up(context, adapter), b_of(context, adapter), out, Transpose::b, out});
}

void write_embedding_adapter_gradients(const LayerContext& context, const LoraAdapter& adapter,
                                       const Tensor& d_out, int64_t padding_token) {
  context.add_weight_gradient({context.layout, adapter.b}, d_out, looked_up(context, adapter));
  const Tensor d_hidden = context.activations.lora.d_hidden.shaped(d_out.rows, adapter.rank);
  context.stream.run(op::Matmul{
      .a = d_out, .b = b_of(context, adapter), .out = d_hidden, .alpha = static_cast<float>(adapter.scale)});
  const Tensor d_a = context.gradient(adapter.a);
  if (!context.gradients.accumulate) context.stream.run(op::Zero{d_a});
  for (int64_t i = 0; i < adapter.rank; ++i) {
    context.stream.run(op::ScatterAddRows{columns_of(d_hidden, {i, i + 1}), context.batch.tokens,
                                          row_as_column(d_a, i), padding_token});
  }
}

}  // namespace zrun
