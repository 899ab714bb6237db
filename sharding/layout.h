#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/tensor.h"

namespace zrun {

// Tensors start on block boundaries, so that no int8 block spans two of them. Shards end on grain boundaries,
// and the gradient norm is summed grain by grain, so that it is the same at any number of ranks.
constexpr int64_t block_elements = int8_block_elements;
constexpr int64_t grain_elements = 4096;

// A sharded unit is gathered into a slot, a reusable buffer. Layers alternate between two slots, and the
// embedding and the head share a third. A tied unit is both, so its gradient stays open during the layers.
enum class UnitKind { layer, edge, tied };
constexpr size_t slot_count = 3;

struct Initializer {
  enum class Kind { constant, normal, uniform };

  Kind kind = Kind::constant;
  float value = 0;        // The constant, the standard deviation, or the bound of [-value, value].
  int64_t zero_row = -1;  // A row that starts at zero instead, as a padding token's embedding does.
};

// Parameters of a unit share a segment if this is equal.
struct ParameterStorage {
  bool frozen = false;        // A frozen parameter has no gradient and no optimizer state.
  std::optional<DType> type;  // For frozen parameters only: overrides EngineOptions::frozen_type.

  bool operator==(const ParameterStorage&) const = default;
};

struct ParameterTraits {
  Initializer initial;
  bool decays = true;
  double learning_rate_factor = 1;
  ParameterStorage storage;
  // If set, the values come from this tensor of the base model: all of it, or these rows in this order.
  std::string source;
  std::vector<int64_t> source_rows;
  std::vector<Range> frozen_elements;  // In a trained parameter, the gradient of these counts as zero.
};

struct Parameter {
  TensorInfo info;
  ParameterTraits traits;
  int unit = 0;
  size_t segment = 0;
  Range elements;  // Inside its segment.
  // Its gradient counts as zero, and it is not updated. Unlike a frozen parameter, it keeps its optimizer
  // state and its place in checkpoints, which a tensor that is frozen in a resumed checkpoint must.
  bool masked = false;
};

// An index into ModelLayout::parameters(), or into frozen_parameters().
struct ParameterId {
  bool frozen = false;
  int index = 0;
};

// A flat buffer of one type, which is sharded and gathered on its own.
struct Segment {
  ParameterStorage storage;
  int64_t used_elements = 0;

  int64_t elements() const { return round_up(used_elements, grain_elements); }
};

constexpr size_t trained_segment = 0;

// The parameters that a model borrows together, such as a layer's.
struct Unit {
  UnitKind kind = UnitKind::layer;
  size_t slot = 0;
  std::vector<Segment> segments{Segment{}};  // The trained one, which may be empty, and then any frozen ones.
  Range parameters;                          // The trained ones.
  int64_t first_grain = 0;                   // Among the grains of all trained segments.

  int64_t trained_elements() const { return segments[trained_segment].elements(); }
};

// A model as an ordered list of units. It does not depend on the number of ranks or on the stage.
class ModelLayout {
 public:
  int add_unit(UnitKind kind);
  // Adds to the last unit.
  ParameterId add_parameter(std::string name, Shape shape, const ParameterTraits& traits = {});
  void mask(int parameter) { parameters_[parameter].masked = true; }

  const std::vector<Unit>& units() const { return units_; }
  int unit_count() const { return static_cast<int>(units_.size()); }
  const std::vector<Parameter>& frozen_parameters() const { return frozen_parameters_; }
  const Parameter& parameter(ParameterId id) const {
    return (id.frozen ? frozen_parameters_ : parameters_)[id.index];
  }
  // A parameter's matrix within a buffer that holds its whole segment.
  Tensor view(const Tensor& segment, ParameterId id) const;

  // An adapter is saved without its frozen base, but a partly frozen model is saved whole.
  void save_frozen() { saves_frozen_ = true; }
  bool saves_frozen() const { return saves_frozen_; }
  // What is saved: the trained parameters, and then the frozen ones if saves_frozen().
  std::vector<TensorInfo> tensors() const;

  // These cover the trained parameters only, which are all that the optimizer sees.
  const std::vector<Parameter>& parameters() const { return parameters_; }
  int64_t parameter_count() const;
  int64_t grains() const;
  // The padding between and after the parameters.
  std::vector<Range> gaps(int unit) const;

 private:
  std::vector<Unit> units_;
  std::vector<Parameter> parameters_;
  std::vector<Parameter> frozen_parameters_;
  bool saves_frozen_ = false;
};

// How a segment is sharded. Collectives move equal shares, so the last ranks of a small segment may own only
// padding.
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
