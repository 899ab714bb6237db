#include "model/flops.h"

namespace zrun {
namespace {

double elements_in_layer_matrices(const ModelLayout& layout) {
  int64_t elements = 0;
  for (const Parameter& parameter : layout.parameters()) {
    if (layout.units()[parameter.unit].kind == UnitKind::layer && parameter.info.shape.size() == 2) {
      elements += parameter.elements.size();
    }
  }
  return static_cast<double>(elements);
}

}  // namespace

FlopCounter::FlopCounter(const DecoderSpec& spec, const DecoderParameters& parameters)
    : spec_(spec),
      model_elements_(elements_in_layer_matrices(parameters.model_layout())),
      adapter_elements_(parameters.base ? elements_in_layer_matrices(parameters.layout) : 0) {}

// Two for each multiplication and addition. A product's backward pass has twice as many as its forward pass,
// or as many if its weights are frozen.
SampleFlops FlopCounter::of_sample(int64_t tokens, int64_t targets) const {
  const auto real = [](int64_t count) { return static_cast<double>(count); };
  double attention = 0;
  for (const LayerSpec& layer : spec_.layers) {
    const int64_t beyond_window = layer.window > 0 ? std::max<int64_t>(tokens - layer.window, 0) : 0;
    const double pairs = real((tokens * tokens) - (beyond_window * beyond_window)) / 2;
    attention += 4 * pairs * real(layer.heads * spec_.head_size);
  }
  const double layers = 2 * real(tokens) * model_elements_;
  const double adapters = 2 * real(tokens) * adapter_elements_;
  const double head = 2 * real(targets) * real(spec_.vocabulary) * real(spec_.width);
  return {.forward_layers = layers + adapters + attention,
          .forward = layers + adapters + attention + head,
          .backward = ((spec_.lora ? 1 : 2) * (layers + head)) + (2 * (adapters + attention))};
}

}  // namespace zrun
