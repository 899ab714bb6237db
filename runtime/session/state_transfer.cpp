#include "runtime/session/state_transfer.h"

#include "model/initial_weights.h"

namespace zrun {
namespace {

using ReadValues =
    std::function<void(const std::string& tensor, int64_t first_element, std::span<float> values)>;

void round_masters_to_weights(const Engine& engine) {
  for (const StateSlice& slice : engine.held_slices()) {
    if (slice.master) engine.stream().run(op::Convert{slice.master, slice.weights});
  }
}

void load_slices(Stream& stream, std::span<const Parameter> parameters, const std::vector<StateSlice>& slices,
                 StateField field, const ReadValues& read) {
  std::vector<float> values;
  std::vector<std::byte> bytes;
  for (const StateSlice& slice : slices) {
    const std::string& name = parameters[slice.parameter].info.name;
    for_each_chunk({0, slice.elements.size()}, extent_elements, [&](Range chunk) {
      const Tensor target = field_of(slice, field).slice(chunk);
      values.resize(chunk.size());
      read(name, slice.elements.begin + chunk.begin, values);
      const bool converts = target.type != DType::f32;
      if (converts) {
        bytes.resize(target.bytes());
        encode_floats(target.type, values, bytes);
      }
      stream.synchronize();  // Keeps one upload in flight, not the whole model.
      stream.upload(converts ? std::span<const std::byte>(bytes) : std::as_bytes(std::span(values)), target);
    });
  }
}

void load_field(const Engine& engine, StateField field, const ReadValues& read) {
  load_slices(engine.stream(), engine.sharding().layout->parameters(), engine.held_slices(), field, read);
}

}  // namespace

const Tensor& field_of(const StateSlice& slice, StateField field) {
  switch (field) {
    case proto::TensorPart::MASTER: return slice.master ? slice.master : slice.weights;
    case proto::TensorPart::EXP_AVG: return slice.exp_avg;
    case proto::TensorPart::EXP_AVG_SQ: return slice.exp_avg_sq;
    default: return slice.weights;
  }
}

void draw_weights(const Engine& engine, uint64_t seed) {
  for (const StateSlice& slice : engine.held_slices()) {
    draw_initial_weights(engine.stream(), engine.sharding().layout->parameters()[slice.parameter], seed,
                         slice.elements, field_of(slice, proto::TensorPart::MASTER));
  }
  round_masters_to_weights(engine);
}

void load_weights(const Engine& engine, const WeightFiles& files) {
  load_field(engine, proto::TensorPart::MASTER, std::bind_front(&WeightFiles::read, &files));
  round_masters_to_weights(engine);
}

void load_base(const Engine& engine, const WeightFiles& files) {
  load_slices(engine.stream(), engine.sharding().layout->frozen_parameters(), engine.frozen_slices(),
              proto::TensorPart::WEIGHTS, std::bind_front(&WeightFiles::read, &files));
}

void load_checkpoint(Engine& engine, SavedState& checkpoint) {
  std::map<std::string_view, int64_t> missed;
  for (const proto::TensorRecord& tensor : checkpoint.manifest().tensors()) {
    missed[tensor.name()] = tensor.missed_updates();
  }
  UpdateCounts counts{.updates = checkpoint.manifest().progress().updates()};
  for (const Parameter& parameter : engine.sharding().layout->parameters()) {
    counts.missed.push_back(missed[parameter.info.name]);
  }
  engine.set_counts(std::move(counts));
  for (const StateField field :
       {proto::TensorPart::MASTER, proto::TensorPart::EXP_AVG, proto::TensorPart::EXP_AVG_SQ}) {
    load_field(engine, field, [&](const std::string& tensor, int64_t first_element, std::span<float> values) {
      checkpoint.read(tensor, field, first_element, values);
    });
  }
  round_masters_to_weights(engine);
}

proto::Manifest describe_engine(const Engine& engine) {
  const Sharding& sharding = engine.sharding();
  proto::Manifest manifest;
  manifest.mutable_progress()->set_updates(engine.counts().updates);
  manifest.mutable_run()->set_ranks(sharding.ranks);
  manifest.mutable_run()->set_zero_stage(sharding.options.stage);
  manifest.mutable_run()->set_zrun_version(ZRUN_VERSION);
  for (const Parameter& parameter : sharding.layout->parameters()) {
    const int64_t missed = engine.counts().missed[manifest.tensors_size()];
    proto::TensorRecord& tensor = *manifest.add_tensors();
    tensor.set_name(parameter.info.name);
    tensor.mutable_shape()->Assign(parameter.info.shape.begin(), parameter.info.shape.end());
    tensor.set_frozen(parameter.masked);
    tensor.set_missed_updates(missed);
  }
  return manifest;
}

RankState owned_state(const Engine& engine, Stream& stream) {
  const Sharding& sharding = engine.sharding();
  RankState state{.rank = sharding.rank,
                  .state_type = sharding.options.state_type,
                  .has_master = sharding.has_master(),
                  .weight_type = sharding.options.weight_type};
  std::vector<StateSlice> slices = engine.owned_slices();
  for (const StateSlice& slice : slices) state.slices.push_back({slice.parameter, slice.elements});
  state.copy = [&stream, slices = std::move(slices)](size_t slice, StateField field, Range part,
                                                     std::span<std::byte> bytes) {
    stream.download(field_of(slices[slice], field).slice(part), bytes);
  };
  return state;
}

}  // namespace zrun
