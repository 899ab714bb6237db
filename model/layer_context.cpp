#include "model/layer_context.h"

namespace zrun {

ParameterStack::ParameterStack(const ModelLayout& layout, ParameterId id)
    : first(id), segment(layout.parameter(id).segment), elements(layout.parameter(id).elements) {
  const Shape& shape = layout.parameter(id).info.shape;
  if (shape.size() > 1) columns = shape.back();
}

bool ParameterStack::try_append(const ModelLayout& layout, ParameterId id) {
  const ParameterStack next(layout, id);
  if (next.segment != segment || next.elements.begin != elements.end || next.columns != columns) return false;
  elements.end = next.elements.end;
  return true;
}

Tensor ParameterStack::within(const Tensor& whole_segment) const {
  const Tensor vector = whole_segment.slice(elements);
  return columns == 0 ? vector : vector.shaped(elements.size() / columns, columns);
}

Tensor ConvertedWeights::linear(const Tensor& stored) {
  if (stored.type == activations_.options.type) return stored;
  if (const auto known = linears_.find(stored.data); known != linears_.end()) return known->second;
  const Tensor& room = activations_.converted_weights;
  if (used_elements_ + stored.elements() > room.elements()) {
    linears_.clear();
    used_elements_ = 0;
  }
  const Tensor out = room.slice({used_elements_, room.elements()}).shaped(stored.rows, stored.columns);
  used_elements_ += room_for(stored.elements());
  stream_.run(is_quantized_weight(stored.type) ? Operation(op::Dequantize{stored, out})
                                               : op::Convert{stored, out});
  return linears_[stored.data] = out;
}

Tensor ConvertedWeights::adapters(const Tensor& stored) {
  if (stored.type == activations_.options.type) return stored;
  const Tensor out = activations_.lora.weights.shaped(1, stored.elements());
  if (!std::exchange(has_adapters_, true)) stream_.run(op::Convert{stored, out});
  return out;
}

Tensor LayerContext::adapter_weight(const ParameterStack& stack) const {
  const Segment& trained = layout.units()[layout.parameter(stack.first).unit].segments[trained_segment];
  return stack.within(converted->adapters(weights[trained_segment].slice({0, trained.used_elements})));
}

void LayerContext::add_weight_gradient(const ParameterStack& weight, const Tensor& d_out,
                                       const Tensor& x) const {
  if (weight.first.frozen) return;
  const Tensor sum = weight.within(gradients.values);
  stream.run(op::Matmul{d_out, x, sum, Transpose::a, gradients.accumulate ? sum : Tensor{}});
}

Tensor LayerContext::operator[](const BufferId& id) const {
  const Buffer& buffer = buffers[id.index];
  const Range own = buffer.holds_one_tile ? Range{0, rows.size()} : rows;
  return buffer.memory.shaped(own.end, buffer.columns).block(own, id.columns);
}

}  // namespace zrun
