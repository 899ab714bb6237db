#pragma once

#include "model/input_offload.h"
#include "model/micro_batch.h"
#include "model/modules.h"
#include "model/sampler.h"
#include "sharding/engine.h"

namespace zrun {

// The units that a training pass borrows.
std::vector<int> borrow_order(const DecoderParameters& parameters);

// The forward and backward passes of a decoder. With an empty micro-batch they borrow and submit as usual,
// and compute nothing.
class Decoder {
 public:
  // `spec` and `parameters` must outlive the decoder.
  Decoder(Streams& streams, const DecoderSpec& spec, const DecoderParameters& parameters,
          Activations activations);

  // Submits the gradient of loss_scale times the sum of the targets' losses.
  // Each step has another `dropout_key`.
  void train(Round& round, const MicroBatch& batch, float loss_scale, uint64_t dropout_key = 0) const;
  void evaluate(Round& round, const MicroBatch& batch) const;

  // These follow the order of an evaluation, and wait for their results.
  std::vector<float> target_losses(Round& round, const MicroBatch& batch) const;
  std::vector<int32_t> draw_tokens(Round& round, const SamplingStep& step, op::TokenFilter filter) const;

  std::span<const int> training_order() const { return borrow_order_; }
  std::span<const int> evaluation_order() const { return training_order().first(spec_.layers.size() + 2); }

 private:
  BatchBuffers upload(Stream& stream, const MicroBatch& batch) const;
  // A pass has a dropout key if it trains.
  Modules borrow(Round& round, int unit, std::optional<uint64_t> dropout_key) const;
  Modules borrow_layer(Round& round, size_t index, std::optional<uint64_t> dropout_key) const;
  void forward(Round& round, const BatchBuffers& batch, std::optional<uint64_t> dropout_key) const;
  Tensor norm_target_rows(const Modules& head, const BatchBuffers& batch) const;
  void compute_loss(Round& round, Modules head, const BatchBuffers& batch,
                    std::optional<float> loss_scale) const;
  void backward_layers(Round& round, const BatchBuffers& batch, uint64_t dropout_key) const;
  Tensor d_hidden(const BatchBuffers& batch) const;

  Streams& streams_;
  const DecoderSpec& spec_;
  const DecoderParameters& parameters_;
  Activations activations_;
  InputOffload offload_;
  std::vector<int> borrow_order_;
};

}  // namespace zrun
