#pragma once

#include <set>

#include "model/blocks/block.h"
#include "model/rope.h"

namespace zrun {

struct SampleFlops {
  double forward_layers = 0;
  double forward = 0;  // With the head.
  double backward = 0;

  double total() const { return forward + backward; }
  double with_recomputation() const { return total() + forward_layers; }
};

// A decoder's modules and the layout of their parameters. It holds no tensor.
struct DecoderParameters {
  // Throws an InputError if a name in spec.lora matches no module.
  explicit DecoderParameters(const DecoderSpec& spec);

  int64_t model_parameter_count() const;
  int64_t adapter_count() const;
  SampleFlops sample_flops(int64_t tokens, int64_t targets) const;
  // False for a tied model too, if the adapter has its own copy of the embedding or the head.
  bool is_tied() const { return head_layer.unit == embedding_unit; }
  const LinearGroup& head_group() const { return head_layer.linears.front().group; }

  // Calls visit(const LinearLayer&) on the layers' linear layers, and then on the head.
  template <class Visit>
  void for_each_linear(const Visit& visit) const {
    for (const LinearLayer& linear : linear_layers) visit(linear);
    visit(head);
  }

  ModelLayout layout;
  std::vector<TensorInfo> model_tensors;  // What the model's weight files hold: all but the adapters.
  int embedding_unit = 0;
  EmbeddingLayer embedding;
  std::vector<DecoderLayer> layers;
  size_t first_backward_layer = 0;  // Nothing below it is trained, so the backward pass ends there.
  DecoderLayer head_layer;          // It has no blocks. With a tied embedding, its unit is embedding_unit.
  NormLayer final_norm;
  LinearLayer head;
  std::vector<LinearLayer> linear_layers;  // All but the head.
  std::vector<RopeTable> rope_tables;
};

// The value of PEFT's `target_modules`. It has a short name such as q_proj if every such module is adapted,
// and otherwise the full names.
std::vector<std::string> adapted_modules(const DecoderParameters& parameters);

struct SizedLinear {
  LinearSpec spec;
  int64_t out_features = 0;
};

// Gives the blocks of a model their parameters and buffers. It alone decides which parameters are frozen, and
// which linear layers get an adapter. Parameters are laid out, and saved, in the order of the calls.
class ModelBuilder {
 public:
  int64_t hidden_size() const { return spec_.hidden_size; }

  ParameterId parameter(std::string_view name, Shape shape, ParameterTraits traits);
  // Linear layers that read the same input.
  LinearGroup linears(int64_t in_features, const std::vector<SizedLinear>& layers);
  // Normalizes each of a token's `groups` groups of `size` elements.
  NormLayer norm(const NormSpec& spec, int64_t size, int64_t groups = 1);
  BufferId buffer(Lifetime lifetime, int64_t columns, BufferType type = BufferType::activation);
  // These set BufferSpec::per_tile on one buffer, and on all that the current block has asked for.
  void confine_to_tiles(const BufferId& id) { layer_->buffers[id.index].per_tile = true; }
  void confine_block_to_tiles();
  // Returns an index into Activations::rope_tables. Layers with equal tables share one.
  size_t rope_table(const RopeTable& table);
  // Runs `add` once all blocks of the current layer have been built. It must ask for no scratch buffer.
  void at_end_of_layer(std::function<void()> add) { at_end_of_layer_.push_back(std::move(add)); }

 private:
  friend DecoderParameters;
  ModelBuilder(const DecoderSpec& spec, DecoderParameters& built)
      : spec_(spec), lora_(spec.lora.value_or(LoraSpec{})), built_(built) {}

  void build();
  void build_layer(size_t index);
  void build_embedding();
  void build_head(bool is_tied);
  Initializer normal() const { return {Initializer::Kind::normal, spec_.initial_deviation}; }
  ParameterId add_to_layout(const TensorInfo& tensor, ParameterTraits traits);
  // Gives the targeted layers their adapters. Their parameters start at this index among the trained ones.
  LinearGroup adapt_and_group(std::span<LinearLayer> layers, int64_t first_parameter, bool is_in_layer);

  // These three answer for the adapter, and note which of its names have matched.
  bool is_saved(std::string_view module);
  bool is_target(const std::string& module, bool is_in_layer);
  std::optional<TrainedRows> trained_rows_for(const std::string& module, const std::string& source);
  void require_names_to_match() const;

  const DecoderSpec& spec_;
  const LoraSpec lora_;  // Without an adapter, it names no module.
  DecoderParameters& built_;
  DecoderLayer* layer_ = nullptr;
  size_t first_buffer_of_block_ = 0;
  std::string prefix_;
  std::vector<std::function<void()>> at_end_of_layer_;
  std::set<std::string> matched_targets_;
  std::set<std::string> matched_saved_;
  std::set<std::string> matched_token_rows_;
};

}  // namespace zrun
