#include "model/parameters.h"

#include <fmt/ranges.h>

#include <map>

#include "core/lora_names.h"

namespace zrun {
namespace {

std::string short_name(const LinearLayer& linear) { return linear.name.substr(linear.name.rfind('.') + 1); }

}  // namespace

DecoderParameters::DecoderParameters(const DecoderSpec& spec) { ModelBuilder(spec, *this).build(); }

int64_t DecoderParameters::model_parameter_count() const {
  int64_t count = 0;
  for (const TensorInfo& tensor : model_tensors) count += tensor.elements();
  return count;
}

std::vector<std::string> adapted_modules(const DecoderParameters& parameters) {
  std::map<std::string, std::vector<std::string>> adapted;
  std::set<std::string> not_everywhere;
  for (const LinearLayer& linear : parameters.linear_layers) {
    if (linear.adapter) {
      adapted[short_name(linear)].push_back(linear.name);
    } else {
      not_everywhere.insert(short_name(linear));
    }
  }
  std::vector<std::string> names;
  for (auto& [kind, modules] : adapted) {
    if (!not_everywhere.contains(kind)) modules = {kind};
    names.insert(names.end(), modules.begin(), modules.end());
  }
  return names;
}

void ModelBuilder::build() {
  built_.embedding_unit = built_.layout.add_unit(spec_.tied_embedding ? UnitKind::tied : UnitKind::edge);
  Initializer initial = normal();
  initial.zero_row = spec_.padding_token;
  built_.embedding =
      parameter(spec_.embedding_name + ".weight", {spec_.vocabulary, hidden_size()}, {.initial = initial});
  if (spec_.tied_embedding) build_head();
  for (size_t index = 0; index < spec_.layers.size(); ++index) build_layer(index);
  if (!spec_.tied_embedding) build_head();
  if (spec_.lora) require_lora_targets(*spec_.lora);
}

void ModelBuilder::build_layer(size_t index) {
  layer_ = &built_.layers.emplace_back(DecoderLayer{.unit = built_.layout.add_unit(UnitKind::layer)});
  prefix_ = fmt::format("{}.{}.", spec_.layers_name, index);
  for (const BlockSpec& block : spec_.layers[index]) {
    if (!layer_->blocks.empty()) layer_->between_blocks.push_back(buffer(Lifetime::saved, hidden_size()));
    layer_->blocks.emplace_back(block, *this);
  }
  for (const auto& add : std::exchange(at_end_of_layer_, {})) add();
}

void ModelBuilder::build_head() {
  layer_ = &built_.head_layer;
  layer_->unit = spec_.tied_embedding ? built_.embedding_unit : built_.layout.add_unit(UnitKind::edge);
  prefix_.clear();
  const ParameterId weight = spec_.tied_embedding ? built_.embedding
                                                  : parameter(spec_.head_name + ".weight",
                                                              {spec_.vocabulary, hidden_size()}, {normal()});
  built_.head = {spec_.head_name, hidden_size(), spec_.vocabulary, weight};
  built_.final_norm = norm(spec_.final_norm, hidden_size());
}

ParameterId ModelBuilder::parameter(std::string_view name, Shape shape, ParameterTraits traits) {
  const TensorInfo& tensor =
      built_.model_tensors.emplace_back(TensorInfo{prefix_ + std::string(name), std::move(shape)});
  traits.storage.frozen |= spec_.lora.has_value();
  return built_.layout.add_parameter(tensor.name, tensor.shape, traits);
}

LinearLayer ModelBuilder::linear(const LinearSpec& spec, int64_t in_features, int64_t out_features) {
  LinearLayer linear{.name = prefix_ + spec.name,
                     .in_features = in_features,
                     .out_features = out_features,
                     .weight = parameter(spec.name + ".weight", {out_features, in_features}, {normal()}),
                     .takes_adapter = spec.takes_adapter};
  if (spec.bias) linear.bias = parameter(spec.name + ".bias", {out_features}, {.decays = false});
  if (spec.takes_adapter && spec_.lora) linear.adapter = adapter_for(*spec_.lora, linear);
  return built_.linear_layers.emplace_back(std::move(linear));
}

NormLayer ModelBuilder::norm(const NormSpec& spec, int64_t size, int64_t groups) {
  const ParameterTraits traits{.initial = {Initializer::Kind::constant, 1}, .decays = false};
  return {parameter(spec.name + ".weight", {size}, traits), spec.epsilon,
          buffer(Lifetime::saved, groups, BufferType::f32)};
}

BufferId ModelBuilder::buffer(Lifetime lifetime, int64_t columns, BufferType type) {
  return layer_->buffers.emplace_back(BufferId{lifetime, type, columns, layer_->buffers.size()});
}

size_t ModelBuilder::rope_table(const RopeTable& table) {
  std::vector<RopeTable>& tables = built_.rope_tables;
  const size_t index = std::ranges::find(tables, table) - tables.begin();
  if (index == tables.size()) tables.push_back(table);
  return index;
}

// As in PEFT, a target matches whole trailing components of a name, A starts uniform, and B starts at zero.
std::optional<LoraAdapter> ModelBuilder::adapter_for(const LoraSpec& lora, const LinearLayer& linear) {
  bool is_target = lora.targets_all;
  for (const std::string& target : lora.targets) {
    if (linear.name != target && !linear.name.ends_with("." + target)) continue;
    matched_targets_.insert(target);
    is_target = true;
  }
  if (!is_target) return std::nullopt;
  const Initializer uniform{Initializer::Kind::uniform,
                            1 / std::sqrt(static_cast<float>(linear.in_features))};
  ModelLayout& layout = built_.layout;
  return LoraAdapter{
      .a = layout.add_parameter(lora_a_name(linear.name), {lora.rank, linear.in_features}, {uniform}),
      .b = layout.add_parameter(lora_b_name(linear.name), {linear.out_features, lora.rank},
                                {.learning_rate_factor = lora.b_learning_rate_factor}),
      .rank = lora.rank,
      .scale = lora.scale,
      .dropout = lora.dropout,
      .index_in_layer = layer_->adapters++};
}

void ModelBuilder::require_lora_targets(const LoraSpec& lora) const {
  std::set<std::string> choices;
  for (const LinearLayer& linear : built_.linear_layers) {
    if (linear.takes_adapter) choices.insert(short_name(linear));
  }
  for (const std::string& target : lora.targets) {
    if (matched_targets_.contains(target)) continue;
    throw InputError(
        "LoRA cannot adapt {:?}, because no linear layer in the model's decoder layers has that name; choose "
        "from {}",
        target, fmt::join(choices, ", "));
  }
  if (built_.layout.parameters().empty()) {
    throw InputError("the model's decoder layers have no linear layer for LoRA to adapt");
  }
}

}  // namespace zrun
