#include "model/linear_group.h"

namespace zrun {
namespace {

bool try_join(const ModelLayout& layout, LinearGroup::Run& run, const LinearLayer& layer) {
  LinearGroup::Run joined = run;
  if (!joined.weight.try_append(layout, layer.weight)) return false;
  if (joined.bias && layer.bias ? !joined.bias->try_append(layout, *layer.bias) : joined.bias || layer.bias) {
    return false;
  }
  joined.outputs.end += layer.out_features;
  run = joined;
  return true;
}

}  // namespace

LinearGroup::LinearGroup(const ModelLayout& layout, std::span<const LinearLayer> layers,
                         const std::function<BufferId(int64_t)>& take_hidden)
    : trained_rows_(layers.front().trained_rows) {
  expect(layers.size() == 1 || !trained_rows_, "trained rows only in a layer of its own");
  std::vector<AdapterGroup::Member> adapted;
  Range outputs;
  Range ranks;
  for (const LinearLayer& layer : layers) {
    outputs = {outputs.end, outputs.end + layer.out_features};
    if (runs_.empty() || !try_join(layout, runs_.back(), layer)) {
      runs_.push_back({ParameterStack(layout, layer.weight), std::nullopt, outputs});
      if (layer.bias) runs_.back().bias.emplace(layout, *layer.bias);
    }
    if (!layer.adapter) continue;
    ranks = {ranks.end, ranks.end + layer.adapter->rank};
    adapted.push_back({*layer.adapter, outputs, ranks});
  }
  adapts_all_ = adapted.size() == layers.size();
  if (!adapted.empty()) adapters_.emplace(layout, std::move(adapted), take_hidden(ranks.end));
}

Tensor LinearGroup::matmul_weight(const LayerContext& context, const Run& run) const {
  const Tensor stored = context.weight(run.weight);
  if (trained_rows_) trained_rows_->write_into(context, stored);
  return context.converted->linear(stored);
}

// An adapter's thin matmul is bound by memory bandwidth. If it can go first, it need not read the output, and
// the layer's own matmul hides that read behind its arithmetic.
void LinearGroup::forward(const LayerContext& context, const Tensor& x, const Tensor& out,
                          const Tensor& addend) const {
  if (adapters_ && adapts_all_) adapters_->forward(context, x, out, addend);
  for (const Run& run : runs_) {
    context.stream.run(op::Matmul{.a = x,
                                  .b = matmul_weight(context, run),
                                  .out = columns_of(out, run.outputs),
                                  .transpose = Transpose::b,
                                  .addend = columns_of(adapts_all_ ? out : addend, run.outputs),
                                  .bias = run.bias ? context.weight(*run.bias) : Tensor{}});
  }
  if (adapters_ && !adapts_all_) adapters_->forward(context, x, out, out);
}

void LinearGroup::backward(const LayerContext& context, const Tensor& x, const Tensor& d_out,
                           const Tensor& d_x, bool accumulate_d_x) const {
  input_gradient(context, d_out, d_x, accumulate_d_x);
  weight_gradients(context, x, d_out);
}

void LinearGroup::input_gradient(const LayerContext& context, const Tensor& d_out, const Tensor& d_x,
                                 bool accumulate_d_x) const {
  if (adapters_) adapters_->input_gradient(context, d_out, d_x, accumulate_d_x);
  Tensor addend = accumulate_d_x || adapters_ ? d_x : Tensor{};
  for (const Run& run : runs_) {
    context.stream.run(op::Matmul{columns_of(d_out, run.outputs), matmul_weight(context, run), d_x,
                                  Transpose::neither, addend});
    addend = d_x;
  }
}

Tensor LinearGroup::bias_gradient(const LayerContext& context, int64_t outputs) const {
  const Run& run = runs_.front();
  if (!run.bias || run.bias->first.frozen || run.outputs.end < outputs) return {};
  return run.bias->within(context.gradients.values).slice({0, outputs});
}

void LinearGroup::weight_gradients(const LayerContext& context, const Tensor& x, const Tensor& d_out,
                                   int64_t summed_outputs) const {
  const GradientBuffer& gradients = context.gradients;
  if (adapters_) adapters_->weight_gradients(context, x, d_out);
  for (const auto& [weight, bias, outputs] : runs_) {
    context.add_weight_gradient(weight, columns_of(d_out, outputs), x);
    const Range rest = outputs.overlap({summed_outputs, out_features()});
    if (!bias || bias->first.frozen || rest.empty()) continue;
    const Tensor sum = bias->within(gradients.values).slice(rest.shifted(-outputs.begin));
    context.stream.run(op::SumColumns{columns_of(d_out, rest), sum, gradients.accumulate});
  }
  if (!trained_rows_) return;
  for (const TrainedRows::Run& run : trained_rows_->runs) {
    const Tensor sum = context.gradient(trained_rows_->values).row_range(run.own);
    context.stream.run(op::Matmul{columns_of(d_out, run.in_matrix), x, sum, Transpose::a,
                                  gradients.accumulate ? sum : Tensor{}});
  }
}

// The backward pass has one matmul for the input's gradient, and one for the weight's unless it is frozen.
Flops LinearGroup::flops(int64_t tokens) const {
  Flops sum;
  const auto add = [&](int64_t weights, bool frozen) {
    const double matmul = 2 * static_cast<double>(tokens) * static_cast<double>(weights);
    sum = sum + Flops{matmul, (frozen ? 1 : 2) * matmul};
  };
  for (const Run& run : runs_) add(run.weight.elements.size(), run.weight.first.frozen);
  if (!adapters_) return sum;
  for (const AdapterGroup::Member& member : adapters_->members()) {
    add(member.ranks.size() * (in_features() + member.outputs.size()), false);
  }
  return sum;
}

}  // namespace zrun
