#pragma once

#include "model/parameters.h"

namespace zrun {

// The operations of the matrix products and the attention.
struct SampleFlops {
  double forward_layers = 0;
  double forward = 0;
  double backward = 0;

  double total() const { return forward + backward; }
  double with_recomputation() const { return total() + forward_layers; }
};

// `spec` must outlive it.
class FlopCounter {
 public:
  FlopCounter(const DecoderSpec& spec, const DecoderParameters& parameters);
  SampleFlops of_sample(int64_t tokens, int64_t targets) const;

 private:
  const DecoderSpec& spec_;
  double model_elements_ = 0;  // In the layers' matrices.
  double adapter_elements_ = 0;
};

}  // namespace zrun
