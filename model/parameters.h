#pragma once

#include <set>

#include "model/blocks/block.h"
#include "model/rope.h"

namespace zrun {

// A decoder's modules and the layout of their parameters. It holds no tensor.
struct DecoderParameters {
  // Throws an InputError if a LoRA target matches no linear layer.
  explicit DecoderParameters(const DecoderSpec& spec);

  int64_t model_parameter_count() const;

  ModelLayout layout;
  std::vector<TensorInfo> model_tensors;  // What the model's weight files hold: all but the adapters.
  int embedding_unit = 0;
  ParameterId embedding;
  std::vector<DecoderLayer> layers;
  DecoderLayer head_layer;  // It has no blocks. With a tied embedding, its unit is embedding_unit.
  NormLayer final_norm;
  LinearLayer head;
  std::vector<LinearLayer> linear_layers;  // Copies of all but the head.
  std::vector<RopeTable> rope_tables;
};

// The value of PEFT's `target_modules`. It has a short name such as q_proj if every such module is adapted,
// and otherwise the full names.
std::vector<std::string> adapted_modules(const DecoderParameters& parameters);

// Gives the blocks of a model their parameters and buffers. It alone decides which parameters are frozen, and
// which linear layers get an adapter. Parameters are laid out, and saved, in the order of the calls.
class ModelBuilder {
 public:
  int64_t hidden_size() const { return spec_.hidden_size; }

  ParameterId parameter(std::string_view name, Shape shape, ParameterTraits traits);
  LinearLayer linear(const LinearSpec& spec, int64_t in_features, int64_t out_features);
  // Normalizes each of a token's `groups` groups of `size` elements.
  NormLayer norm(const NormSpec& spec, int64_t size, int64_t groups = 1);
  BufferId buffer(Lifetime lifetime, int64_t columns, BufferType type = BufferType::activation);
  // Returns an index into Activations::rope_tables. Layers with equal tables share one.
  size_t rope_table(const RopeTable& table);
  // Runs `add` once all blocks of the current layer have been built.
  void at_end_of_layer(std::function<void()> add) { at_end_of_layer_.push_back(std::move(add)); }

 private:
  friend DecoderParameters;
  ModelBuilder(const DecoderSpec& spec, DecoderParameters& built) : spec_(spec), built_(built) {}

  void build();
  void build_layer(size_t index);
  void build_head();
  Initializer normal() const { return {Initializer::Kind::normal, spec_.initial_deviation}; }
  std::optional<LoraAdapter> adapter_for(const LoraSpec& lora, const LinearLayer& linear);
  void require_lora_targets(const LoraSpec& lora) const;

  const DecoderSpec& spec_;
  DecoderParameters& built_;
  DecoderLayer* layer_ = nullptr;
  std::string prefix_;
  std::vector<std::function<void()>> at_end_of_layer_;
  std::set<std::string> matched_targets_;
};

}  // namespace zrun
