#include "model/lora.h"

#include <fmt/ranges.h>

#include <array>
#include <map>
#include <set>

#include "core/lora_names.h"

namespace zrun {
namespace {

template <class Layers, class Visit>
void for_each_linear(Layers& layer, const ModelLayout& model, const Visit& visit) {
  const std::array maps{&layer.query, &layer.key, &layer.value, &layer.output,
                        &layer.gate,  &layer.up,  &layer.down};
  static_assert(maps.size() == LayerParameters::most_linear_maps);
  for (auto* map : maps) {
    if (map->weight == LinearParameters::absent) continue;
    const TensorInfo& weight = model.parameters()[map->weight].info;
    visit(*map, weight.name.substr(0, weight.name.rfind('.')), weight.shape);
  }
}

std::string last_part(const std::string& module) { return module.substr(module.rfind('.') + 1); }

}  // namespace

void add_adapters(const LoraSpec& lora, DecoderParameters& parameters) {
  const ModelLayout& base = parameters.base.emplace(std::exchange(parameters.layout, {}));
  ModelLayout& adapters = parameters.layout;
  const std::set<std::string, std::less<>> targets(lora.targets.begin(), lora.targets.end());
  auto unmatched = targets;
  std::set<std::string> kinds;
  const auto is_target = [&](std::string_view module) {
    bool matches = lora.targets_all;
    for (size_t dot = 0; dot != std::string_view::npos; module.remove_prefix(dot + 1)) {
      matches |= targets.contains(module);
      unmatched.erase(std::string(module));
      dot = module.find('.');
    }
    return matches;
  };

  adapters.add_unit(base.units().front().kind);
  for (LayerParameters& layer : parameters.layers) {
    adapters.add_unit(UnitKind::layer);
    for_each_linear(layer, base, [&](LinearParameters& map, const std::string& module, const Shape& shape) {
      kinds.insert(last_part(module));
      if (!is_target(module)) return;
      map.lora = {adapters.add_parameter(lora_a_name(module), {lora.rank, shape[1]}),
                  adapters.add_parameter(lora_b_name(module), {shape[0], lora.rank})};
      adapters.scale_rate(map.lora->b, lora.b_rate_factor);
    });
  }
  if (adapters.unit_count() < base.unit_count()) adapters.add_unit(UnitKind::edge);

  if (!unmatched.empty()) {
    throw InputError("LoRA cannot adapt {:?}: it is no linear map in this model's layers, which have {}",
                     *unmatched.begin(), fmt::join(kinds, ", "));
  }
  if (adapters.parameters().empty()) {
    throw InputError("the model's layers have no linear map for LoRA to adapt");
  }
}

std::vector<std::string> adapted_modules(const DecoderParameters& parameters) {
  std::map<std::string, std::vector<std::string>> adapted;
  std::set<std::string> not_everywhere;
  for (const LayerParameters& layer : parameters.layers) {
    for_each_linear(layer, parameters.model_layout(),
                    [&](const LinearParameters& map, const std::string& module, const Shape& /*shape*/) {
                      if (map.lora) {
                        adapted[last_part(module)].push_back(module);
                      } else {
                        not_everywhere.insert(last_part(module));
                      }
                    });
  }
  std::vector<std::string> names;
  for (auto& [kind, modules] : adapted) {
    if (!not_everywhere.contains(kind)) modules = {kind};
    names.insert(names.end(), modules.begin(), modules.end());
  }
  return names;
}

}  // namespace zrun
