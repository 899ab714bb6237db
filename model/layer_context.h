#pragma once

#include "model/activations.h"
#include "sharding/engine.h"

namespace zrun {

// Parameters that lie back to back in one segment, seen as one matrix, or as one vector if they are vectors.
struct ParameterStack {
  ParameterStack(const ModelLayout& layout, ParameterId id);

  // Appends the parameter, unless padding or another parameter lies between them.
  bool try_append(const ModelLayout& layout, ParameterId id);
  // The stack within a buffer that holds its whole segment.
  Tensor within(const Tensor& whole_segment) const;

  ParameterId first;
  size_t segment = 0;
  Range elements;
  int64_t columns = 0;  // 0 for vectors.
};

// Converts a borrowed unit's weights to the activations' type, each only once while there is room to keep it.
class ConvertedWeights {
 public:
  ConvertedWeights(Stream& stream, const Activations& activations)
      : stream_(stream), activations_(activations) {}

  // Weights start at multiples of 256 bytes, as the arena's buffers do.
  static int64_t room_for(int64_t elements) { return round_up(elements, 128); }

  // A linear layer's weight. The result is valid until the next call.
  Tensor linear(const Tensor& stored);
  // The trained segment, which holds the adapters. Their matmuls run in that type, as under PyTorch's
  // autocast.
  Tensor adapters(const Tensor& stored);

 private:
  Stream& stream_;
  const Activations& activations_;
  std::map<const std::byte*, Tensor> linears_;  // By their stored weights.
  int64_t used_elements_ = 0;
  bool has_adapters_ = false;
};

// The weights, gradients and buffers of one layer, for some tokens of one micro-batch.
struct LayerContext {
  Stream& stream;
  const ModelLayout& layout;
  const Activations& activations;
  const LayerBuffers& buffers;
  const BatchBuffers& batch;
  UnitWeights weights;
  std::optional<uint64_t> dropout_key;  // Absent unless the pass trains.
  std::shared_ptr<ConvertedWeights> converted = std::make_shared<ConvertedWeights>(stream, activations);
  GradientBuffer gradients;
  Range rows{0, batch.tokens.columns};  // The tokens to compute: all of them, or a tile.
  bool is_recomputing = false;          // The forward pass has already filled the kept buffers.

  Tensor weight(ParameterId id) const { return layout.view(weights[layout.parameter(id).segment], id); }
  Tensor weight(const ParameterStack& stack) const { return stack.within(weights[stack.segment]); }
  Tensor adapter_weight(const ParameterStack& stack) const;
  // Absent if the parameter is frozen.
  Tensor gradient(ParameterId id) const { return id.frozen ? Tensor{} : layout.view(gradients.values, id); }
  // The weight's gradient (+)= d_out' x, unless it is frozen.
  void add_weight_gradient(const ParameterStack& weight, const Tensor& d_out, const Tensor& x) const;

  const Tensor& flat(const BufferId& id) const { return buffers[id.index].memory; }
  // The buffer's part for these rows.
  Tensor operator[](const BufferId& id) const;
  // These rows of a tensor that has one for each token. An absent tensor stays absent.
  Tensor rows_of(const Tensor& all) const { return all ? all.row_range(rows) : all; }

  bool is_tiled() const { return activations.options.tiling.enabled; }
  // Calls work(const LayerContext&) on each tile in order, or once if there is no tiling. Later tiles add to
  // the gradients of the first.
  template <class Work>
  void for_each_tile(const Work& work) const {
    const DecoderOptions& options = activations.options;
    LayerContext tile = *this;
    for_each_chunk(rows, options.tiling.rows(options.device, rows.size()), [&](Range own) {
      tile.rows = own;
      work(std::as_const(tile));
      tile.gradients.accumulate = true;
    });
  }
};

// These columns of all rows. An absent tensor stays absent.
inline Tensor columns_of(const Tensor& matrix, Range columns) {
  return matrix ? matrix.block({0, matrix.rows}, columns) : matrix;
}

}  // namespace zrun
