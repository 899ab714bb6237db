#include "model/decoder.h"

#include <ranges>

namespace zrun {
namespace {

bool idle(const BatchBuffers& batch) { return batch.tokens.columns == 0; }

// Returns the part of the buffer that the values fill, or an absent tensor if there are no values.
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

std::vector<int32_t> trained_row_of_each_token(const EmbeddingLayer& embedding, const MicroBatch& batch) {
  std::vector<int32_t> indices;
  if (!embedding.trained_rows) return indices;
  const std::map<int64_t, int32_t>& rows = embedding.trained_rows->index_of_row;
  for (const int32_t token : batch.tokens) {
    indices.push_back(token != embedding.padding_token && rows.contains(token) ? rows.at(token) : -1);
  }
  return indices;
}

}  // namespace

std::vector<int> borrow_order(const DecoderParameters& parameters) {
  std::vector<int> order{parameters.embedding_unit};
  for (const DecoderLayer& layer : parameters.layers) order.push_back(layer.unit);
  order.push_back(parameters.head_layer.unit);
  for (const DecoderLayer& layer :
       parameters.layers | std::views::drop(parameters.first_backward_layer) | std::views::reverse) {
    order.push_back(layer.unit);
  }
  if (parameters.embedding.adapter) order.push_back(parameters.embedding_unit);
  return order;
}

Decoder::Decoder(Streams& streams, const DecoderSpec& spec, const DecoderParameters& parameters,
                 Activations activations)
    : streams_(streams),
      spec_(spec),
      parameters_(parameters),
      activations_(std::move(activations)),
      input_copied_(streams.device.make_event()),
      borrow_order_(borrow_order(parameters)) {
  if (!activations_.offloaded.empty()) streams.add_copy_streams();
  for (size_t index = 0; index < parameters.rope_tables.size(); ++index) {
    const Tensor& table = activations_.rope_tables[index];
    const std::vector<float> values = parameters.rope_tables[index].values(table.rows);
    streams.compute->upload(std::as_bytes(std::span(values)), table);
  }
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
          .target_weights = upload_into(stream, batch.target_weights, buffers.target_weights),
          .trained_rows = upload_into(stream, trained_row_of_each_token(parameters_.embedding, batch),
                                      buffers.trained_rows),
          .longest_sample = std::ranges::max(batch.positions) + 1};
}

LayerContext Decoder::borrow(Round& round, int unit, const LayerBuffers& buffers, const BatchBuffers& batch,
                             std::optional<uint64_t> dropout_key) const {
  return {round.stream(), parameters_.layout, activations_, buffers, batch, round.borrow(unit), dropout_key};
}

void Decoder::copy_input(Lane lane, size_t layer, int64_t elements) const {
  const Tensor device = activations_.hidden[layer].slice({0, elements});
  const Tensor host = activations_.offloaded[layer].slice({0, elements});
  const bool stores = lane == Lane::to_host;
  Stream& stream = streams_.stream_of(lane);
  streams_.order_after_compute(stream);
  streams_.traced(
      {lane, stores ? "store input of layer" : "fetch input of layer", static_cast<int64_t>(layer)},
      [&] { stream.run(stores ? op::Copy{device, host} : op::Copy{host, device}); });
  stream.record(*input_copied_);
}

LayerContext Decoder::forward(Round& round, const BatchBuffers& batch,
                              std::optional<uint64_t> dropout_key) const {
  const std::vector<Tensor>& hidden = activations_.hidden;
  const LayerBuffers no_buffers;
  const LayerContext embedding = borrow(round, parameters_.embedding_unit, no_buffers, batch, dropout_key);
  if (!idle(batch)) parameters_.embedding.forward(embedding, per_token(hidden[0], batch));
  for (size_t index = 0; index < parameters_.layers.size(); ++index) {
    const DecoderLayer& layer = parameters_.layers[index];
    const LayerContext context = borrow(round, layer.unit, activations_.layers[index], batch, dropout_key);
    if (idle(batch)) continue;
    const Tensor input = per_token(hidden[index], batch);
    if (dropout_key && !activations_.offloaded.empty()) {
      // This layer's output overwrites the previous layer's input, so the copy of that must finish first.
      round.stream().wait(*input_copied_);
      if (index < activations_.offloaded.size()) copy_input(Lane::to_host, index, input.elements());
    }
    streams_.traced({Lane::compute, "forward layer", static_cast<int64_t>(index)},
                    [&] { layer.forward(context, input, per_token(hidden[index + 1], batch)); });
  }
  return borrow(round, parameters_.head_layer.unit, activations_.head.buffers, batch, dropout_key);
}

void Decoder::run_head(LayerContext& head, Range targets, const Tensor& logits) const {
  head.rows = {0, targets.size()};
  const Tensor selected = activations_.head.selected.shaped(targets.size(), spec_.hidden_size);
  const Tensor normed = activations_.head.normed.shaped(targets.size(), spec_.hidden_size);
  head.stream.run(op::GatherRows{per_token(activations_.hidden.back(), head.batch),
                                 head.batch.target_rows.slice(targets), selected});
  parameters_.final_norm.forward(head, selected, normed);
  parameters_.head_group().forward(head, normed, logits);
}

// Only tokens with a target reach the head, a chunk at a time. With a loss scale, each chunk's backward pass
// follows at once, so the full logits never exist, and d_hidden ends as the gradient of the last layer's
// output.
void Decoder::compute_loss(Round& round, const LayerContext& head, std::optional<float> loss_scale) const {
  Stream& stream = round.stream();
  const BatchBuffers& batch = head.batch;
  const HeadActivations& buffers = activations_.head;
  const int64_t targets = batch.targets.columns;
  const Tensor d_hidden = per_token(activations_.d_hidden, batch);
  if (loss_scale) stream.run(op::Zero{d_hidden});

  // Evaluation and log-probabilities keep fp32 logits, as sampling does.
  const Tensor& all_logits = loss_scale ? buffers.logits : buffers.sampled_logits;
  const int64_t most_rows = all_logits.elements() / spec_.vocabulary;
  // The chunks are about equal, so that the last is not left with a few rows.
  const int64_t even_rows = ceil_div(targets, ceil_div(targets, most_rows));
  LayerContext chunk = head;
  for_each_chunk({0, targets}, std::min(round_up(even_rows, head_row_multiple), most_rows), [&](Range rows) {
    const auto hidden = [&](const Tensor& buffer) { return buffer.shaped(rows.size(), spec_.hidden_size); };
    const Tensor logits = all_logits.shaped(rows.size(), spec_.vocabulary);
    const Tensor d_logits = loss_scale ? buffers.d_logits.shaped(rows.size(), spec_.vocabulary) : Tensor{};
    run_head(chunk, rows, logits);
    stream.run(op::CrossEntropy{logits, batch.targets.slice(rows), buffers.losses.slice(rows), d_logits,
                                loss_scale.value_or(1),
                                batch.target_weights ? batch.target_weights.slice(rows) : Tensor{}});
    if (!loss_scale) return;
    const Tensor d_normed = hidden(buffers.d_normed);
    parameters_.head_group().backward(chunk, hidden(buffers.normed), d_logits, d_normed, false);
    parameters_.final_norm.backward(chunk, hidden(buffers.selected), d_normed, d_normed, false);
    stream.run(op::ScatterAddRows{d_normed, batch.target_rows.slice(rows), d_hidden});
    chunk.gradients.accumulate = true;
    chunk.dropout_key = mix64(chunk.dropout_key.value_or(0));  // A mask counts rows from its chunk's start.
  });
  stream.run(op::Sum{buffers.losses.slice({0, targets}), round.loss_sum()});
}

void Decoder::backward_layers(Round& round, const BatchBuffers& batch, uint64_t dropout_key) const {
  for (size_t index = parameters_.layers.size(); index-- > parameters_.first_backward_layer;) {
    const DecoderLayer& layer = parameters_.layers[index];
    LayerContext context = borrow(round, layer.unit, activations_.layers[index], batch, dropout_key);
    context.gradients = round.open_gradient(layer.unit);
    context.is_recomputing = true;
    if (!idle(batch)) {
      const Tensor input = per_token(activations_.hidden[index], batch);
      if (!activations_.offloaded.empty()) {
        round.stream().wait(*input_copied_);
        if (index > parameters_.first_backward_layer) {
          copy_input(Lane::to_device, index - 1, input.elements());
        }
      }
      streams_.traced({Lane::compute, "backward layer", static_cast<int64_t>(index)}, [&] {
        // The last layer needs no recomputation: the shared buffers still hold its activations.
        if (activations_.options.recompute && index + 1 < parameters_.layers.size()) {
          layer.forward(context, input, {});
        }
        layer.backward(context, input, per_token(activations_.d_hidden, batch));
      });
    }
    round.submit_gradient(layer.unit);
  }
}

// A tied embedding adds its gradient to the head's, and their unit is submitted once.
void Decoder::backward_embedding(Round& round, const LayerContext& head) const {
  const int unit = parameters_.embedding_unit;
  LayerContext context =
      parameters_.embedding.adapter ? borrow(round, unit, head.buffers, head.batch, head.dropout_key) : head;
  context.gradients = parameters_.is_tied() ? head.gradients : round.open_gradient(unit);
  if (!idle(head.batch)) {
    parameters_.embedding.backward(context, per_token(activations_.d_hidden, head.batch),
                                   parameters_.is_tied());
  }
  round.submit_gradient(unit);
}

void Decoder::train(Round& round, const MicroBatch& batch, float loss_scale, uint64_t dropout_key) const {
  const BatchBuffers uploaded = upload(round.stream(), batch);
  const uint64_t micro_batch_key = extend_key(dropout_key, round.micro_batch().value_or(0));
  LayerContext head = forward(round, uploaded, micro_batch_key);
  head.gradients = round.open_gradient(parameters_.head_layer.unit);
  if (!batch.empty()) {
    streams_.traced({Lane::compute, "loss of micro-batch", round.micro_batch().value_or(0)},
                    [&] { compute_loss(round, head, loss_scale); });
  }
  if (!parameters_.is_tied()) round.submit_gradient(parameters_.head_layer.unit);
  backward_layers(round, uploaded, micro_batch_key);
  backward_embedding(round, head);
}

void Decoder::evaluate(Round& round, const MicroBatch& batch) const {
  const BatchBuffers uploaded = upload(round.stream(), batch);
  const LayerContext head = forward(round, uploaded, std::nullopt);
  if (!batch.empty()) compute_loss(round, head, std::nullopt);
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
  LayerContext head = forward(round, uploaded, std::nullopt);
  if (idle(uploaded)) return {};

  const int64_t draws = uploaded.target_rows.columns;
  const Tensor& tokens = activations_.batch.targets;
  const Tensor& room = activations_.head.sampled_logits;
  for_each_chunk({0, draws}, room.elements() / spec_.vocabulary, [&](Range rows) {
    const Tensor logits = room.shaped(rows.size(), spec_.vocabulary);
    run_head(head, rows, logits);
    stream.run(op::DrawTokens{logits, uploaded.draws.slice(rows), tokens.slice(rows), filter});
  });
  return download_from<int32_t>(stream, tokens, draws);
}

}  // namespace zrun
