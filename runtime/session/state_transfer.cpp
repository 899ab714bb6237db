#include "runtime/session/state_transfer.h"

#include "runtime/session/hardware/host_cores.h"

namespace zrun {
namespace {

using ReadValues =
    std::function<void(const Parameter& parameter, int64_t first_element, std::span<float> values)>;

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
    for_each_chunk({0, slice.elements.size()}, extent_elements, [&](Range chunk) {
      const Tensor target = field_of(slice, field).slice(chunk);
      values.resize(chunk.size());
      read(parameters[slice.parameter], slice.elements.begin + chunk.begin, values);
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

ReadValues field_reader(SavedState& checkpoint, StateField field) {
  return [&checkpoint, field](const Parameter& parameter, int64_t first_element, std::span<float> values) {
    checkpoint.read(parameter.info.name, field, first_element, values);
  };
}

// Loads the weights of every tensor in ModelLayout::tensors().
void load_saved_weights(const Engine& engine, const ReadValues& read) {
  const ModelLayout& layout = *engine.sharding().layout;
  load_field(engine, proto::TensorPart::MASTER, read);
  round_masters_to_weights(engine);
  if (!layout.saves_frozen()) return;
  load_slices(engine.stream(), layout.frozen_parameters(), engine.frozen_slices(), proto::TensorPart::WEIGHTS,
              read);
}

void read_source(const WeightFiles& files, const Parameter& parameter, int64_t first_element,
                 std::span<float> values) {
  const ParameterTraits& traits = parameter.traits;
  if (traits.source_rows.empty()) return files.read(traits.source, first_element, values);
  const int64_t columns = parameter.info.shape.back();
  while (!values.empty()) {
    const int64_t column = first_element % columns;
    const int64_t count = std::min(columns - column, std::ssize(values));
    files.read(traits.source, (traits.source_rows[first_element / columns] * columns) + column,
               values.first(count));
    values = values.subspan(count);
    first_element += count;
  }
}

// A piece at a time, so that no rank ever holds the unquantized tensor.
void load_quantized(const Engine& engine, const WeightFiles& files, const Parameter& parameter,
                    const StateSlice& slice) {
  const std::string& name = parameter.traits.source;
  const DType type = slice.weights.type;
  const QuantizedTensor* stored = files.quantized(name);
  const QuantizedTensor tensor =
      stored != nullptr
          ? *stored
          : QuantizedTensor::of(std::bind_front(&WeightFiles::read, &files, name), parameter.elements.size(),
                                type, engine.sharding().options.frozen_type, usable_cores());
  expect(tensor.type == type, "weights that are stored in the layout's type");
  std::vector<std::byte> blocks;
  for_each_chunk({0, slice.elements.size()}, 16 * mebi, [&](Range chunk) {
    blocks.resize(stored_bytes(type, chunk.size()));
    tensor.read_blocks(chunk.shifted(slice.elements.begin), blocks);
    engine.stream().synchronize();
    engine.stream().upload(blocks, slice.weights.slice(chunk));
  });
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

void draw_initial_weights(Stream& stream, const Parameter& parameter, uint64_t seed, Range elements,
                          const Tensor& out) {
  const Initializer& initial = parameter.traits.initial;
  const uint64_t key = random_key(seed, RandomPurpose::initial_weights, 0, parameter.info.name);
  if (initial.kind == Initializer::Kind::normal) {
    stream.run(op::RandomNormal{out, initial.value, key, elements.begin});
  } else {
    std::vector<float> values(elements.size(), initial.value);
    for (int64_t i = 0; i < elements.size() && initial.kind == Initializer::Kind::uniform; ++i) {
      const uint32_t bits = random_bits(key, static_cast<uint32_t>(elements.begin + i)).first;
      values[i] *= (2 * to_unit_interval(bits)) - 1;
    }
    std::vector<std::byte> bytes(out.bytes());
    encode_floats(out.type, values, bytes);
    stream.upload(bytes, out);
  }
  const int64_t columns = parameter.info.shape.back();
  const Range zeros = Range{0, columns}.shifted(initial.zero_row * columns).overlap(elements);
  if (!zeros.empty()) stream.run(op::Zero{out.slice(zeros.shifted(-elements.begin))});
}

void draw_weights(const Engine& engine, uint64_t seed) {
  const ModelLayout& layout = *engine.sharding().layout;
  const auto draw = [&](std::span<const Parameter> parameters, const std::vector<StateSlice>& slices) {
    for (const StateSlice& slice : slices) {
      draw_initial_weights(engine.stream(), parameters[slice.parameter], seed, slice.elements,
                           field_of(slice, proto::TensorPart::MASTER));
    }
  };
  draw(layout.parameters(), engine.held_slices());
  if (layout.saves_frozen()) draw(layout.frozen_parameters(), engine.frozen_slices());
  round_masters_to_weights(engine);
}

void load_weights(const Engine& engine, const WeightFiles& files) {
  load_saved_weights(engine, [&](const Parameter& parameter, int64_t first_element, std::span<float> values) {
    files.read(parameter.info.name, first_element, values);
  });
}

void load_weights(const Engine& engine, SavedState& checkpoint) {
  load_field(engine, proto::TensorPart::MASTER, field_reader(checkpoint, proto::TensorPart::WEIGHTS));
  round_masters_to_weights(engine);
}

void load_base(const Engine& engine, const WeightFiles& files) {
  const std::vector<Parameter>& parameters = engine.sharding().layout->frozen_parameters();
  for (const StateSlice& slice : engine.frozen_slices()) {
    if (is_quantized_weight(slice.weights.type)) {
      load_quantized(engine, files, parameters[slice.parameter], slice);
    } else {
      load_slices(engine.stream(), parameters, {slice}, proto::TensorPart::WEIGHTS,
                  std::bind_front(read_source, std::cref(files)));
    }
  }
}

void copy_from_base(const Engine& engine, const WeightFiles& files) {
  const std::vector<Parameter>& parameters = engine.sharding().layout->parameters();
  std::vector<StateSlice> slices = engine.held_slices();
  std::erase_if(slices,
                [&](const StateSlice& slice) { return parameters[slice.parameter].traits.source.empty(); });
  load_slices(engine.stream(), parameters, slices, proto::TensorPart::MASTER,
              std::bind_front(read_source, std::cref(files)));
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
  load_saved_weights(engine, field_reader(checkpoint, proto::TensorPart::MASTER));
  for (const StateField field : {proto::TensorPart::EXP_AVG, proto::TensorPart::EXP_AVG_SQ}) {
    load_field(engine, field, field_reader(checkpoint, field));
  }
}

proto::Manifest describe_engine(const Engine& engine) {
  const Sharding& sharding = engine.sharding();
  proto::Manifest manifest;
  manifest.mutable_progress()->set_updates(engine.counts().updates);
  manifest.mutable_run()->set_ranks(sharding.ranks);
  manifest.mutable_run()->set_zero_stage(sharding.options.stage);
  manifest.mutable_run()->set_zrun_version(ZRUN_VERSION);
  const std::vector<Parameter>& trained = sharding.layout->parameters();
  for (const TensorInfo& info : sharding.layout->tensors()) {
    const size_t index = manifest.tensors_size();
    proto::TensorRecord& tensor = *manifest.add_tensors();
    tensor.set_name(info.name);
    tensor.mutable_shape()->Assign(info.shape.begin(), info.shape.end());
    tensor.set_frozen(index >= trained.size() || trained[index].masked);
    // A frozen tensor has missed every update, which Adam's bias correction needs if it is trained later.
    const UpdateCounts& counts = engine.counts();
    tensor.set_missed_updates(index < trained.size() ? counts.missed[index] : counts.updates);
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
  if (sharding.layout->saves_frozen()) {
    const auto first_frozen = static_cast<int>(sharding.layout->parameters().size());
    for (const StateSlice& slice : engine.owned_frozen_slices()) {
      state.slices.push_back({first_frozen + slice.parameter, slice.elements, true});
      slices.push_back(slice);
    }
  }
  state.copy = [&stream, slices = std::move(slices)](size_t slice, StateField field, Range part,
                                                     std::span<std::byte> bytes) {
    stream.download(field_of(slices[slice], field).slice(part), bytes);
  };
  return state;
}

}  // namespace zrun
