#include "model/decoder.h"

#include <ranges>

#include "model/layer.h"
#include "model/rope.h"

namespace zrun {
namespace {

bool idle(const BatchBuffers& batch) { return batch.tokens.columns == 0; }

// The part of the buffer that the values fill; absent without any.
template <class Value>
Tensor upload_into(Stream& stream, const std::vector<Value>& values, const Tensor& buffer) {
  if (values.empty()) return {};
  const std::span bytes = std::as_bytes(std::span(values));
  const Tensor filled = buffer.shaped(1, std::ssize(bytes) / element_bytes(buffer.type));
  stream.upload(bytes, filled);
  return filled;
}

template <class Value>
std::vector<Value> download_from(Stream& stream, const Tensor& buffer, int64_t count) {
  std::vector<Value> values(count);
  if (count > 0) stream.download(buffer.slice({0, count}), std::as_writable_bytes(std::span(values)));
  return values;
}

}  // namespace

std::vector<int> borrow_order(const DecoderParameters& parameters) {
  std::vector<int> order{parameters.embedding_unit};
  for (const LayerParameters& layer : parameters.layers) order.push_back(layer.unit);
  order.push_back(parameters.head_unit);
  for (const LayerParameters& layer : parameters.layers | std::views::reverse) order.push_back(layer.unit);
  return order;
}

Decoder::Decoder(Streams& streams, const DecoderSpec& spec, const DecoderParameters& parameters,
                 Activations activations)
    : streams_(streams),
      spec_(spec),
      parameters_(parameters),
      activations_(std::move(activations)),
      offload_(streams, activations_),
      borrow_order_(borrow_order(parameters)) {
  const std::vector<float> table = rope_table(spec.rope, spec.head_size, activations_.rope_table.rows);
  streams.compute->upload(std::as_bytes(std::span(table)), activations_.rope_table);
}

BatchBuffers Decoder::upload(Stream& stream, const MicroBatch& batch) const {
  if (batch.empty()) return {};
  expect(!batch.target_rows.empty(), "a micro-batch with a target");
  const BatchBuffers& buffers = activations_.batch;
  return {.tokens = upload_into(stream, batch.tokens, buffers.tokens),
          .positions = upload_into(stream, batch.positions, buffers.positions),
          .sample_starts = upload_into(stream, batch.sample_starts, buffers.sample_starts),
          .target_rows = upload_into(stream, batch.target_rows, buffers.target_rows),
          .targets = upload_into(stream, batch.targets, buffers.targets),
          .target_weights = upload_into(stream, batch.target_weights, buffers.target_weights)};
}

Modules Decoder::borrow(Round& round, int unit, std::optional<uint64_t> dropout_key) const {
  return {round.stream(), spec_, parameters_, activations_.lora, round.borrow(unit), dropout_key};
}

Modules Decoder::borrow_layer(Round& round, size_t index, std::optional<uint64_t> dropout_key) const {
  Modules modules = borrow(round, parameters_.layers[index].unit, dropout_key);
  modules.kept_lows = activations_.layers[index].lows;
  return modules;
}

Tensor Decoder::d_hidden(const BatchBuffers& batch) const {
  return activations_.d_hidden.shaped(batch.tokens.columns, spec_.width);
}

void Decoder::forward(Round& round, const BatchBuffers& batch, std::optional<uint64_t> dropout_key) const {
  const Modules embedding = borrow(round, parameters_.embedding_unit, dropout_key);
  if (!idle(batch)) {
    round.stream().run(op::GatherRows{embedding.weight(parameters_.embedding), batch.tokens,
                                      activations_.hidden.front().shaped(batch.tokens.columns, spec_.width)});
  }
  for (size_t index = 0; index < spec_.layers.size(); ++index) {
    const Modules modules = borrow_layer(round, index, dropout_key);
    if (idle(batch)) continue;
    if (dropout_key) offload_.before_forward(index, d_hidden(batch).elements());
    streams_.traced({Lane::compute, "forward layer", static_cast<int64_t>(index)},
                    [&] { Layer(modules, spec_, parameters_, activations_, batch, index).forward(); });
  }
}

// [targets, width]: the input of the head's projection.
Tensor Decoder::norm_target_rows(const Modules& head, const BatchBuffers& batch) const {
  const HeadActivations& buffers = activations_.head;
  const Tensor selected = buffers.selected.shaped(batch.target_rows.columns, spec_.width);
  const Tensor normed = buffers.norm.values.shaped(selected.rows, spec_.width);
  head.stream.run(op::GatherRows{activations_.hidden.back().shaped(batch.tokens.columns, spec_.width),
                                 batch.target_rows, selected});
  head.norm(parameters_.final_norm, selected, buffers.norm.inverse_rms, normed);
  return normed;
}

// Only rows with a target reach the head, a chunk at a time. With a loss scale each chunk's backward pass
// follows at once, so the full logits never exist, and d_hidden ends as the gradient of the last layer's
// output.
void Decoder::compute_loss(Round& round, Modules head, const BatchBuffers& batch,
                           std::optional<float> loss_scale) const {
  Stream& stream = round.stream();
  const HeadActivations& buffers = activations_.head;
  const int64_t targets = batch.targets.columns;
  const Tensor selected = buffers.selected.shaped(targets, spec_.width);
  const Tensor d_normed = activations_.scratch.d_norm.shaped(targets, spec_.width);
  const LinearParameters projection{parameters_.head};
  const Modules final_norm = head;

  const Tensor normed = norm_target_rows(final_norm, batch);
  for_each_chunk({0, targets}, ceil_div(targets, ceil_div(targets, buffers.chunk_rows)), [&](Range rows) {
    const Tensor logits = buffers.logits.shaped(rows.size(), spec_.vocabulary);
    const Tensor d_logits = loss_scale ? buffers.d_logits.shaped(rows.size(), spec_.vocabulary) : Tensor{};
    head.linear(projection, normed.row_range(rows), logits);
    stream.run(op::CrossEntropy{logits, batch.targets.slice(rows), buffers.losses.slice(rows), d_logits,
                                loss_scale.value_or(1),
                                batch.target_weights ? batch.target_weights.slice(rows) : Tensor{}});
    if (!loss_scale) return;
    head.linear_backward(projection, normed.row_range(rows), d_logits, d_normed.row_range(rows), false);
    head.gradients.accumulate = true;
  });
  stream.run(op::Sum{buffers.losses.slice({0, targets}), round.loss_sum()});
  if (!loss_scale) return;

  final_norm.norm_backward(parameters_.final_norm, selected, buffers.norm.inverse_rms, d_normed, d_normed,
                           false);
  stream.run(op::Zero{d_hidden(batch)});
  stream.run(op::ScatterAddRows{d_normed, batch.target_rows, d_hidden(batch)});
}

void Decoder::backward_layers(Round& round, const BatchBuffers& batch, uint64_t dropout_key) const {
  for (size_t index = spec_.layers.size(); index-- > 0;) {
    const int unit = parameters_.layers[index].unit;
    Modules modules = borrow_layer(round, index, dropout_key);
    modules.gradients = round.open_gradient(unit);
    if (!idle(batch)) {
      const Layer layer(modules, spec_, parameters_, activations_, batch, index);
      offload_.before_backward(index, d_hidden(batch).elements());
      streams_.traced({Lane::compute, "backward layer", static_cast<int64_t>(index)}, [&] {
        // The shared buffers still hold the last layer's activations.
        if (activations_.recompute && index + 1 < spec_.layers.size()) layer.recompute();
        layer.backward(d_hidden(batch));
      });
    }
    round.submit_gradient(unit);
  }
}

void Decoder::train(Round& round, const MicroBatch& batch, float loss_scale, uint64_t dropout_key) const {
  const BatchBuffers uploaded = upload(round.stream(), batch);
  const uint64_t own_key = extend_key(dropout_key, round.micro_batch().value_or(0));
  forward(round, uploaded, own_key);

  Modules head = borrow(round, parameters_.head_unit, own_key);
  head.gradients = round.open_gradient(parameters_.head_unit);
  if (!batch.empty()) {
    streams_.traced({Lane::compute, "loss of micro-batch", round.micro_batch().value_or(0)},
                    [&] { compute_loss(round, head, uploaded, loss_scale); });
  }
  if (!spec_.tied_embedding) round.submit_gradient(parameters_.head_unit);

  backward_layers(round, uploaded, own_key);

  // A tied embedding adds its second gradient to the head's, and is submitted once.
  const GradientBuffer gradients = spec_.tied_embedding ? GradientBuffer{head.gradients.values, true}
                                                        : round.open_gradient(parameters_.embedding_unit);
  if (!batch.empty() && !parameters_.base) {
    const Tensor d_embedding = parameters_.layout.view(gradients.values, parameters_.embedding);
    if (!gradients.accumulate) round.stream().run(op::Zero{d_embedding});
    round.stream().run(
        op::ScatterAddRows{d_hidden(uploaded), uploaded.tokens, d_embedding, spec_.padding_token});
  }
  round.submit_gradient(parameters_.embedding_unit);
}

void Decoder::evaluate(Round& round, const MicroBatch& batch) const {
  const BatchBuffers uploaded = upload(round.stream(), batch);
  forward(round, uploaded, std::nullopt);
  const Modules head = borrow(round, parameters_.head_unit, std::nullopt);
  if (!batch.empty()) compute_loss(round, head, uploaded, std::nullopt);
}

std::vector<float> Decoder::target_losses(Round& round, const MicroBatch& batch) const {
  evaluate(round, batch);
  return download_from<float>(round.stream(), activations_.head.losses, std::ssize(batch.targets));
}

std::vector<int32_t> Decoder::draw_tokens(Round& round, const SamplingStep& step,
                                          op::TokenFilter filter) const {
  Stream& stream = round.stream();
  BatchBuffers uploaded = upload(stream, step.batch);
  uploaded.draws = upload_into(stream, step.draws, activations_.batch.draws);
  uploaded.cache_rows = upload_into(stream, step.cache_rows, activations_.batch.cache_rows);
  uploaded.first_cache_row = step.first_cache_row;
  forward(round, uploaded, std::nullopt);
  const Modules head = borrow(round, parameters_.head_unit, std::nullopt);
  if (idle(uploaded)) return {};

  const Tensor normed = norm_target_rows(head, uploaded);
  const Tensor& tokens = activations_.batch.targets;
  for_each_chunk({0, normed.rows}, activations_.head.chunk_rows, [&](Range rows) {
    const Tensor logits = activations_.head.logits.shaped(rows.size(), spec_.vocabulary);
    head.linear({parameters_.head}, normed.row_range(rows), logits);
    stream.run(op::DrawTokens{logits, uploaded.draws.slice(rows), tokens.slice(rows), filter});
  });
  return download_from<int32_t>(stream, tokens, normed.rows);
}

}  // namespace zrun
