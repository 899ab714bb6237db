#pragma once

#include "model/micro_batch.h"
#include "model/parameters.h"
#include "model/sampler.h"
#include "sharding/engine.h"

namespace zrun {

// The units that a training pass borrows, in order.
std::vector<int> borrow_order(const DecoderParameters& parameters);

// The forward and backward passes of a decoder. With an empty micro-batch they compute nothing, but still
// borrow weights and submit gradients, because those calls are collectives.
class Decoder {
 public:
  // `spec` and `parameters` must outlive the decoder.
  Decoder(Streams& streams, const DecoderSpec& spec, const DecoderParameters& parameters,
          Activations activations);

  // Submits the gradient of loss_scale times the sum of the targets' losses. Pass a new `dropout_key` for
  // each step.
  void train(Round& round, const MicroBatch& batch, float loss_scale, uint64_t dropout_key = 0) const;
  void evaluate(Round& round, const MicroBatch& batch) const;

  // These borrow in evaluation_order(), and block until their results are on the host.
  std::vector<float> target_losses(Round& round, const MicroBatch& batch) const;
  std::vector<int32_t> draw_tokens(Round& round, const SamplingStep& step, op::TokenFilter filter) const;

  std::span<const int> training_order() const { return borrow_order_; }
  std::span<const int> evaluation_order() const { return training_order().first(spec_.layers.size() + 2); }

 private:
  BatchBuffers upload(Stream& stream, const MicroBatch& batch) const;
  // A pass has a dropout key only if it trains.
  LayerContext borrow(Round& round, int unit, const LayerBuffers& buffers, const BatchBuffers& batch,
                      std::optional<uint64_t> dropout_key) const;
  // Runs the embedding and the layers, and returns the context of the head.
  LayerContext forward(Round& round, const BatchBuffers& batch, std::optional<uint64_t> dropout_key) const;
  // Computes the logits of these targets, and sets the context's rows to their number.
  void run_head(LayerContext& head, Range targets, const Tensor& logits) const;
  void compute_loss(Round& round, const LayerContext& head, std::optional<float> loss_scale) const;
  void backward_layers(Round& round, const BatchBuffers& batch, uint64_t dropout_key) const;
  void backward_embedding(Round& round, const LayerContext& head) const;
  // Copies a layer's input to the host or back, overlapped with the compute that is queued next.
  void copy_input(Lane lane, size_t layer, int64_t elements) const;
  // The buffer as [tokens, hidden_size].
  Tensor per_token(const Tensor& buffer, const BatchBuffers& batch) const {
    return buffer.shaped(batch.tokens.columns, spec_.hidden_size);
  }

  Streams& streams_;
  const DecoderSpec& spec_;
  const DecoderParameters& parameters_;
  Activations activations_;
  std::unique_ptr<Event> input_copied_;
  std::vector<int> borrow_order_;
};

}  // namespace zrun
