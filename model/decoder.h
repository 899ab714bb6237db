#pragma once

#include "model/micro_batch.h"
#include "model/modules.h"
#include "sharding/engine.h"

namespace zrun {

// The forward and backward passes of a decoder. With an empty micro-batch they borrow and submit as usual,
// and compute nothing.
class Decoder {
 public:
  // `spec` and `parameters` must outlive the decoder.
  Decoder(Stream& stream, const DecoderSpec& spec, const DecoderParameters& parameters,
          Activations activations);

  // Submits the gradient of loss_scale times the sum of the targets' losses.
  void train(Round& round, const MicroBatch& batch, float loss_scale) const;
  void evaluate(Round& round, const MicroBatch& batch) const;

  std::span<const int> training_order() const { return borrow_order_; }
  std::span<const int> evaluation_order() const { return training_order().first(spec_.layers.size() + 2); }

 private:
  BatchBuffers upload(Stream& stream, const MicroBatch& batch) const;
  Modules borrow(Round& round, int unit) const;
  void forward(Round& round, const BatchBuffers& batch) const;
  void compute_loss(Round& round, Modules head, const BatchBuffers& batch,
                    std::optional<float> loss_scale) const;
  void backward_layers(Round& round, const BatchBuffers& batch) const;
  Tensor d_hidden(const BatchBuffers& batch) const;

  const DecoderSpec& spec_;
  const DecoderParameters& parameters_;
  Activations activations_;
  std::vector<int> borrow_order_;
};

}  // namespace zrun
