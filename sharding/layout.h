#pragma once

#include <string>
#include <vector>

#include "core/tensor.h"

namespace zrun {

// Tensors start on blocks. Shards end on grains, the pieces in which the gradient norm is summed.
constexpr int64_t block_elements = int8_block_elements;
constexpr int64_t grain_elements = 4096;

// A unit that is not kept whole passes through a slot: layers take turns in two, and the large units at a
// model's ends share a third. A tied unit is both ends, and its gradient stays open while the layers pass.
enum class UnitKind { layer, edge, tied };
constexpr size_t slot_count = 3;

struct Parameter {
  TensorInfo info;
  int unit = 0;
  Range elements;          // Inside its unit.
  bool frozen = false;     // Its gradient counts as zero, and it is not updated.
  double rate_factor = 1;  // On the learning rate.
};

struct Unit {
  UnitKind kind = UnitKind::layer;
  size_t slot = 0;
  Range parameters;
  int64_t first_grain = 0;  // Among the grains of the whole model.
  int64_t elements = 0;     // A whole number of grains, which may be none.
};

// A model as an ordered list of flat buffers. It does not depend on ranks or stage.
class ModelLayout {
 public:
  int add_unit(UnitKind kind);
  // Adds to the last unit, and returns the parameter's index.
  int add_parameter(std::string name, Shape shape);
  void freeze(int parameter) { parameters_[parameter].frozen = true; }
  void scale_rate(int parameter, double factor) { parameters_[parameter].rate_factor = factor; }

  const std::vector<Unit>& units() const { return units_; }
  const std::vector<Parameter>& parameters() const { return parameters_; }
  int unit_count() const { return static_cast<int>(units_.size()); }
  std::vector<TensorInfo> tensors() const;
  int64_t parameter_count() const;
  int64_t grains() const;

  // The stretches of a unit that belong to no parameter.
  std::vector<Range> gaps(int unit) const;

  // A parameter's matrix within a buffer that holds its whole unit.
  Tensor view(const Tensor& unit_buffer, int parameter) const;

 private:
  std::vector<Unit> units_;
  std::vector<Parameter> parameters_;
};

// How a unit is cut among ranks. Collectives move equal shares; the last ranks of a small unit may own
// nothing.
struct Partition {
  int64_t elements = 0;
  int ranks = 1;

  constexpr int64_t share() const { return ceil_div(elements, grain_elements * ranks) * grain_elements; }
  constexpr int64_t padded_elements() const { return share() * ranks; }
  constexpr Range padded_share(int rank) const { return {share() * rank, share() * (rank + 1)}; }
  constexpr Range owned(int rank) const {
    return {std::min(share() * rank, elements), std::min(share() * (rank + 1), elements)};
  }
};

}  // namespace zrun
