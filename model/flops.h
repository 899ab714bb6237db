#pragma once

#include "model/parameters.h"

namespace zrun {

struct SampleFlops {
  double forward_layers = 0;
  double forward = 0;  // With the head.
  double backward = 0;

  double total() const { return forward + backward; }
  double with_recomputation() const { return total() + forward_layers; }
};

class FlopCounter {
 public:
  // `parameters` must outlive the counter.
  explicit FlopCounter(const DecoderParameters& parameters) : parameters_(parameters) {}

  SampleFlops of_sample(int64_t tokens, int64_t targets) const {
    Flops layers;
    for (size_t index = 0; index < parameters_.layers.size(); ++index) {
      for (const ResidualBlock& block : parameters_.layers[index].blocks)
        layers = layers + block.flops(tokens);
      if (index < parameters_.first_backward_layer) layers.backward = 0;
    }
    const Flops all = layers + parameters_.head.flops(targets);
    return {layers.forward, all.forward, all.backward};
  }

 private:
  const DecoderParameters& parameters_;
};

}  // namespace zrun
