#include "model/parameters.h"

#include <fmt/ranges.h>

#include <map>

#include "core/lora_names.h"

namespace zrun {
namespace {

std::string short_name(const std::string& module) { return module.substr(module.rfind('.') + 1); }

}  // namespace

DecoderParameters::DecoderParameters(const DecoderSpec& spec) { ModelBuilder(spec, *this).build(); }

int64_t DecoderParameters::model_parameter_count() const {
  int64_t count = 0;
  for (const TensorInfo& tensor : model_tensors) count += tensor.elements();
  return count;
}

int64_t DecoderParameters::adapter_count() const {
  int64_t count = embedding.adapter ? 1 : 0;
  for_each_linear([&](const LinearLayer& linear) { count += linear.adapter ? 1 : 0; });
  return count;
}

SampleFlops DecoderParameters::sample_flops(int64_t tokens, int64_t targets) const {
  Flops in_layers;
  for (size_t index = 0; index < layers.size(); ++index) {
    for (const ResidualBlock& block : layers[index].blocks) in_layers = in_layers + block.flops(tokens);
    if (index < first_backward_layer) in_layers.backward = 0;
  }
  const Flops all = in_layers + head_group().flops(targets);
  return {in_layers.forward, all.forward, all.backward};
}

std::vector<std::string> adapted_modules(const DecoderParameters& parameters) {
  std::map<std::string, std::vector<std::string>> adapted;
  std::set<std::string> not_everywhere;
  const auto add = [&](const auto& module) {
    if (module.adapter) {
      adapted[short_name(module.name)].push_back(module.name);
    } else {
      not_everywhere.insert(short_name(module.name));
    }
  };
  add(parameters.embedding);
  parameters.for_each_linear(add);
  std::vector<std::string> names;
  for (auto& [kind, modules] : adapted) {
    if (!not_everywhere.contains(kind)) modules = {kind};
    names.insert(names.end(), modules.begin(), modules.end());
  }
  return names;
}

void ModelBuilder::build() {
  ModelLayout& layout = built_.layout;
  const bool is_tied = spec_.tied_embedding && !is_saved(spec_.embedding_name) && !is_saved(spec_.head_name);
  built_.embedding_unit = layout.add_unit(is_tied ? UnitKind::tied : UnitKind::edge);
  build_embedding();
  if (is_tied) build_head(true);
  for (size_t index = 0; index < spec_.layers.size(); ++index) build_layer(index);
  if (!is_tied) build_head(false);
  if (spec_.lora) {
    require_names_to_match();
  } else {
    layout.save_frozen();
  }

  const EmbeddingLayer& embedding = built_.embedding;
  if (!embedding.weight.frozen || embedding.adapter || embedding.trained_rows) return;
  const auto is_trained = [&](const DecoderLayer& layer) {
    return !layout.units()[layer.unit].parameters.empty();
  };
  built_.first_backward_layer = std::ranges::find_if(built_.layers, is_trained) - built_.layers.begin();
}

void ModelBuilder::build_embedding() {
  const std::string& name = spec_.embedding_name;
  Initializer initial = normal();
  initial.zero_row = spec_.padding_token;
  EmbeddingLayer& embedding = built_.embedding;
  embedding.name = name;
  embedding.weight = parameter(name + ".weight", {spec_.vocabulary, hidden_size()}, {.initial = initial});
  embedding.padding_token = spec_.padding_token;
  embedding.noise = spec_.noise;
  embedding.trained_rows = trained_rows_for(name, name + ".weight");
  if (!is_target(name, false)) return;
  // PEFT starts an embedding's A at zero, and its B at random.
  ModelLayout& layout = built_.layout;
  embedding.adapter = LoraAdapter{
      .a =
          layout.add_parameter(adapter_tensor_name(name, embedding_a_suffix), {lora_.rank, spec_.vocabulary}),
      .b = layout.add_parameter(adapter_tensor_name(name, embedding_b_suffix), {hidden_size(), lora_.rank},
                                {Initializer{Initializer::Kind::normal, 1}}),
      .rank = lora_.rank,
      .scale = lora_.scale};
}

void ModelBuilder::build_layer(size_t index) {
  layer_ = &built_.layers.emplace_back(DecoderLayer{.unit = built_.layout.add_unit(UnitKind::layer)});
  prefix_ = fmt::format("{}.{}.", spec_.layers_name, index);
  for (const BlockSpec& block : spec_.layers[index]) {
    if (!layer_->blocks.empty()) layer_->between_blocks.push_back(buffer(Lifetime::saved, hidden_size()));
    first_buffer_of_block_ = layer_->buffers.size();
    ResidualBlock built(block, *this);  // Its buffers take their block's number from the list's size.
    layer_->blocks.push_back(std::move(built));
  }
  for (const auto& add : std::exchange(at_end_of_layer_, {})) add();
}

void ModelBuilder::build_head(bool is_tied) {
  layer_ = &built_.head_layer;
  layer_->unit = is_tied ? built_.embedding_unit : built_.layout.add_unit(UnitKind::edge);
  prefix_.clear();
  const TensorInfo tensor{spec_.head_name + ".weight", {spec_.vocabulary, hidden_size()}};
  const std::string source = spec_.tied_embedding ? spec_.embedding_name + ".weight" : tensor.name;
  LinearLayer& head =
      built_.head = {spec_.head_name, hidden_size(), spec_.vocabulary, built_.embedding.weight};
  if (!spec_.tied_embedding) built_.model_tensors.push_back(tensor);
  if (!is_tied) head.weight = add_to_layout(tensor, {.initial = normal(), .source = source});
  head.trained_rows = trained_rows_for(head.name, source);
  if (is_tied && (head.trained_rows || (is_target(head.name, false) && built_.embedding.trained_rows))) {
    throw InputError(
        "the model ties {} to its embedding, so it shares the embedding's trained tokens; name only the "
        "embedding in peft_trainable_token_indices, and take {} out of the LoRA targets",
        head.name, head.name);
  }
  if (is_tied) head.trained_rows = built_.embedding.trained_rows;
  adapt_and_group({&head, 1}, std::ssize(built_.layout.parameters()), false);
  built_.final_norm = norm(spec_.final_norm, hidden_size());
}

ParameterId ModelBuilder::parameter(std::string_view name, Shape shape, ParameterTraits traits) {
  const TensorInfo& tensor =
      built_.model_tensors.emplace_back(TensorInfo{prefix_ + std::string(name), std::move(shape)});
  traits.source = tensor.name;
  return add_to_layout(tensor, std::move(traits));
}

ParameterId ModelBuilder::add_to_layout(const TensorInfo& tensor, ParameterTraits traits) {
  if (is_saved(std::string_view(tensor.name).substr(0, tensor.name.rfind('.')))) {
    traits.storage = {};
    // PEFT's LoRA+ gives vectors the learning rate of B.
    if (tensor.shape.size() == 1) traits.learning_rate_factor = lora_.b_learning_rate_factor;
    return built_.layout.add_parameter(adapter_tensor_name(tensor.name), tensor.shape, traits);
  }
  const auto unfrozen = spec_.unfrozen.find(tensor.name);
  if (unfrozen == spec_.unfrozen.end()) {
    traits.storage.frozen |= spec_.lora || !spec_.unfrozen.empty();
  } else {
    const int64_t columns = tensor.elements() / tensor.shape.front();
    for (const Range rows : unfrozen->second) {
      traits.frozen_elements.push_back({rows.begin * columns, rows.end * columns});
    }
  }
  return built_.layout.add_parameter(tensor.name, tensor.shape, traits);
}

// All weights come first, and then all biases, so that each kind lies back to back.
LinearGroup ModelBuilder::linears(int64_t in_features, const std::vector<SizedLinear>& layers) {
  const int64_t first_parameter = std::ssize(built_.layout.parameters());
  for (const auto& [spec, out_features] : layers) {
    ParameterTraits traits{normal()};
    if (spec_.quantization && !spec_.quantization->skipped.contains(prefix_ + spec.name)) {
      traits.storage = {true, spec_.quantization->type};
    }
    built_.linear_layers.push_back(
        {.name = prefix_ + spec.name,
         .in_features = in_features,
         .out_features = out_features,
         .weight = parameter(spec.name + ".weight", {out_features, in_features}, traits)});
  }
  const std::span made = std::span(built_.linear_layers).last(layers.size());
  for (size_t i = 0; i < layers.size(); ++i) {
    const auto& [spec, out_features] = layers[i];
    if (spec.bias) made[i].bias = parameter(spec.name + ".bias", {out_features}, {.decays = false});
  }
  return adapt_and_group(made, first_parameter, true);
}

// As in PEFT, A starts uniform, and B starts at zero. All A matrices come first, so that they can be stacked.
LinearGroup ModelBuilder::adapt_and_group(std::span<LinearLayer> layers, int64_t first_parameter,
                                          bool is_in_layer) {
  ModelLayout& layout = built_.layout;
  // A mask's number counts trained tensors module by module, so that it does not depend on their layout.
  int64_t tensors = first_parameter;
  for (LinearLayer& linear : layers) {
    tensors += (linear.weight.frozen ? 0 : 1) + (linear.bias && !linear.bias->frozen ? 1 : 0);
    if (!is_target(linear.name, is_in_layer)) continue;
    const Initializer uniform{Initializer::Kind::uniform,
                              1 / std::sqrt(static_cast<float>(linear.in_features))};
    linear.adapter = LoraAdapter{
        .a = layout.add_parameter(lora_a_name(linear.name), {lora_.rank, linear.in_features}, {uniform}),
        .rank = lora_.rank,
        .scale = lora_.scale,
        .dropout = lora_.dropout,
        .mask_number = tensors};
    tensors += 2;
  }
  for (LinearLayer& linear : layers) {
    if (!linear.adapter) continue;
    linear.adapter->b = layout.add_parameter(lora_b_name(linear.name), {linear.out_features, lora_.rank},
                                             {.learning_rate_factor = lora_.b_learning_rate_factor});
  }
  const LinearGroup group(layout, layers, [&](int64_t ranks) { return buffer(Lifetime::kept, ranks); });
  layer_->linears.push_back({layer_->blocks.size(), group});
  return group;
}

NormLayer ModelBuilder::norm(const NormSpec& spec, int64_t size, int64_t groups) {
  const ParameterTraits traits{.initial = {Initializer::Kind::constant, 1}, .decays = false};
  return {parameter(spec.name + ".weight", {size}, traits), spec.epsilon,
          buffer(Lifetime::saved, groups, BufferType::f32)};
}

BufferId ModelBuilder::buffer(Lifetime lifetime, int64_t columns, BufferType type) {
  layer_->buffers.push_back({lifetime, type, columns, layer_->blocks.size()});
  return {layer_->buffers.size() - 1, {0, columns}};
}

void ModelBuilder::confine_block_to_tiles() {
  for (BufferSpec& spec : std::span(layer_->buffers).subspan(first_buffer_of_block_)) spec.per_tile = true;
}

size_t ModelBuilder::rope_table(const RopeTable& table) {
  std::vector<RopeTable>& tables = built_.rope_tables;
  const size_t index = std::ranges::find(tables, table) - tables.begin();
  if (index == tables.size()) tables.push_back(table);
  return index;
}

bool ModelBuilder::is_saved(std::string_view module) {
  bool matches = false;
  for (const std::string& entry : lora_.saved) {
    if (!is_saved_by(module, entry)) continue;
    matched_saved_.insert(entry);
    matches = true;
  }
  return matches;
}

// As in PEFT, a target matches whole trailing components of a name, and a saved module gets no adapter.
bool ModelBuilder::is_target(const std::string& module, bool is_in_layer) {
  bool matches = lora_.targets_all && is_in_layer;
  for (const std::string& target : lora_.targets) {
    if (module != target && !module.ends_with("." + target)) continue;
    matched_targets_.insert(target);
    matches = true;
  }
  return matches && !is_saved(module);
}

std::optional<TrainedRows> ModelBuilder::trained_rows_for(const std::string& module,
                                                          const std::string& source) {
  const auto entry = std::ranges::find_if(lora_.token_rows, [&](const auto& each) {
    return each.first.empty() ? module == spec_.embedding_name : module.ends_with(each.first);
  });
  if (entry == lora_.token_rows.end()) return std::nullopt;
  const std::vector<int64_t>& rows = entry->second;
  matched_token_rows_.insert(entry->first);
  if (is_saved(module) || is_target(module, false)) {
    throw InputError(
        "{} has peft_trainable_token_indices, so it cannot also be a LoRA target or in "
        "lora_modules_to_save; choose one way to train it",
        module);
  }
  if (std::ranges::max(rows) >= spec_.vocabulary) {
    throw InputError(
        "peft_trainable_token_indices has {}, but the last token of the model is {}; correct it, or add the "
        "token under tokens",
        std::ranges::max(rows), spec_.vocabulary - 1);
  }
  return TrainedRows(
      built_.layout.add_parameter(adapter_tensor_name(module, token_rows_suffix),
                                  {std::ssize(rows), hidden_size()}, {.source = source, .source_rows = rows}),
      rows);
}

void ModelBuilder::require_names_to_match() const {
  std::set<std::string> choices{short_name(spec_.embedding_name), short_name(spec_.head_name)};
  for (const auto& [name, rows] : lora_.token_rows) {
    if (matched_token_rows_.contains(name)) continue;
    throw InputError(
        "peft_trainable_token_indices names {:?}, which has no token rows of its own; choose from {}", name,
        fmt::join(choices, ", "));
  }
  for (const LinearLayer& linear : built_.linear_layers) choices.insert(short_name(linear.name));
  for (const std::string& target : lora_.targets) {
    if (matched_targets_.contains(target)) continue;
    throw InputError(
        "LoRA cannot adapt {:?}, because no linear layer or embedding has that name; choose from {}", target,
        fmt::join(choices, ", "));
  }
  for (const std::string& entry : lora_.saved) {
    if (matched_saved_.contains(entry)) continue;
    throw InputError(
        "lora_modules_to_save names {:?}, but the model has no such module; choose from norm, {}", entry,
        fmt::join(choices, ", "));
  }
  if (built_.adapter_count() == 0) {
    throw InputError(
        "no linear layer is left for LoRA to adapt; name one that is not in lora_modules_to_save");
  }
}

}  // namespace zrun
