#include "sharding/layout.h"

#include "core/random.h"
#include "core/text.h"

namespace zrun {

int ModelLayout::add_unit(UnitKind kind) {
  const int64_t next_parameter = std::ssize(parameters_);
  units_.push_back({.kind = kind,
                    .slot = kind == UnitKind::layer ? units_.size() % 2 : slot_count - 1,
                    .parameters = {next_parameter, next_parameter},
                    .first_grain = grains()});
  return unit_count() - 1;
}

ParameterId ModelLayout::add_parameter(std::string name, Shape shape, const ParameterTraits& traits) {
  const ParameterStorage& storage = traits.storage;
  expect(!units_.empty(), "a unit to add to");
  expect(storage.frozen || !storage.type, "all trained parameters to have the engine's weight type");
  TensorInfo info{std::move(name), std::move(shape)};
  if (info.elements() > max_tensor_elements) {
    throw InputError("{} would have {} elements, and the limit for one tensor is {}", info.name,
                     format_count(info.elements()), format_count(max_tensor_elements));
  }
  Unit& unit = units_.back();
  const size_t segment = std::ranges::find(unit.segments, storage, &Segment::storage) - unit.segments.begin();
  if (segment == unit.segments.size()) unit.segments.push_back({storage});
  int64_t& used = unit.segments[segment].used_elements;
  const int64_t alignment =
      std::max(block_elements, traits_of(storage.type.value_or(DType::f32)).block_elements);
  const Range elements = Range{0, info.elements()}.shifted(round_up(used, alignment));
  used = elements.end;

  std::vector<Parameter>& list = storage.frozen ? frozen_parameters_ : parameters_;
  list.push_back({std::move(info), traits, unit_count() - 1, segment, elements});
  unit.parameters.end = std::ssize(parameters_);
  return {storage.frozen, static_cast<int>(list.size() - 1)};
}

std::vector<TensorInfo> ModelLayout::tensors() const {
  std::vector<TensorInfo> tensors;
  tensors.reserve(parameters_.size());
  for (const Parameter& parameter : parameters_) tensors.push_back(parameter.info);
  if (!saves_frozen_) return tensors;
  for (const Parameter& parameter : frozen_parameters_) tensors.push_back(parameter.info);
  return tensors;
}

int64_t ModelLayout::parameter_count() const {
  int64_t count = 0;
  for (const Parameter& parameter : parameters_) count += parameter.elements.size();
  return count;
}

int64_t ModelLayout::grains() const {
  return units_.empty() ? 0 : units_.back().first_grain + (units_.back().trained_elements() / grain_elements);
}

std::vector<Range> ModelLayout::gaps(int unit) const {
  const Range members = units_[unit].parameters;
  std::vector<Range> gaps;
  for (int64_t i = members.begin; i < members.end; ++i) {
    const Range gap{parameters_[i].elements.end, i + 1 < members.end ? parameters_[i + 1].elements.begin
                                                                     : units_[unit].trained_elements()};
    if (!gap.empty()) gaps.push_back(gap);
  }
  return gaps;
}

Tensor ModelLayout::view(const Tensor& segment, ParameterId id) const {
  const Parameter& wanted = parameter(id);
  const int64_t columns = wanted.info.shape.back();
  return segment.slice(wanted.elements).shaped(wanted.elements.size() / columns, columns);
}

}  // namespace zrun
