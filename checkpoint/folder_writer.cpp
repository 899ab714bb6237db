#include "checkpoint/folder_writer.h"

#include "checkpoint/listed_file.h"

namespace zrun {

std::vector<StateField> RankState::shard_fields() const {
  std::vector<StateField> fields{proto::TensorPart::EXP_AVG, proto::TensorPart::EXP_AVG_SQ};
  if (has_master) fields.push_back(proto::TensorPart::MASTER);
  return fields;
}

std::string shard_name(DType state_type, int rank) {
  return fmt::format("{}_zero_pp_rank_{}_optim_states.safetensors", type_name(state_type), rank);
}

FolderWriter::Target FolderWriter::open(std::string_view name, OpenMode mode, int64_t size) {
  const Target target{unsynced_.emplace_back(files_.open(folder_ / name, mode)).get(), record_.add_files(),
                      mode == OpenMode::update};
  target.record->set_name(std::string(name));
  target.record->set_size(size);
  return target;
}

proto::Extent& FolderWriter::write_extent(const Target& target, int64_t offset,
                                          std::span<const std::byte> bytes) {
  target.file->write_at(offset, bytes);
  target.file->begin_sync({offset, offset + std::ssize(bytes)});
  if (target.whole != nullptr) target.whole->update(bytes);
  proto::Extent& extent = *target.record->add_extents();
  extent.set_offset(offset);
  extent.set_size(std::ssize(bytes));
  extent.set_sha256(sha256(bytes));
  if (target.is_shared) extent.set_edges(edges_of(bytes));
  return extent;
}

void FolderWriter::write_slice(const Target& target, int64_t offset, const RankState& state, size_t slice,
                               StateField field, DType type) {
  const auto& [tensor, elements, is_frozen] = state.slices[slice];
  for_each_chunk({0, elements.size()}, extent_elements, [&](Range chunk) {
    buffer_.resize(stored_bytes(type, chunk.size()));
    state.copy(slice, field, chunk, buffer_);
    proto::TensorPart& part =
        *write_extent(target, offset + stored_bytes(type, chunk.begin), buffer_).mutable_part();
    part.set_tensor(tensor);
    part.set_field(field);
    part.set_type(part_type(type));
    part.set_first_element(elements.begin + chunk.begin);
  });
}

void FolderWriter::write_whole_file(std::string_view name, std::string_view contents) {
  const Target target = open(name, OpenMode::create, std::ssize(contents));
  const std::string& digest = write_extent(target, 0, bytes_of(contents)).sha256();
  if (whole_hashes_ == WholeHashes::yes) target.record->set_sha256(digest);
}

void FolderWriter::sync() {
  for (const auto& file : unsynced_) file->sync();
  close();
}

void FolderWriter::create_model_files(const ModelFiles& model) {
  for (const auto& file : model.files) files_.open(folder_ / file.name, OpenMode::create);
}

void FolderWriter::write_headers(const ModelFiles& model) {
  for (const auto& [name, layout] : model.files) {
    write_extent(open(name, OpenMode::update, layout.file_bytes), 0, bytes_of(layout.header));
  }
  if (const std::optional<std::string> index = model.index_json()) {
    write_whole_file(weights_index_name, *index);
  }
}

void FolderWriter::write_weights(const ModelFiles& model, const RankState& state) {
  if (state.rank == 0) write_headers(model);
  std::map<size_t, Target> targets;
  for (size_t slice = 0; slice < state.slices.size(); ++slice) {
    const auto [file, offset] = model.places[state.slices[slice].tensor];
    if (!targets.contains(file)) {
      targets.emplace(file,
                      open(model.files[file].name, OpenMode::update, model.files[file].layout.file_bytes));
    }
    write_slice(targets.at(file), offset + (state.slices[slice].elements.begin * element_bytes(model.type)),
                state, slice, proto::TensorPart::WEIGHTS, model.type);
  }
}

void FolderWriter::write_shard(const ModelFiles& model, const RankState& state) {
  const std::vector<StateField> fields = state.shard_fields();
  std::vector<TensorInfo> entries;
  std::vector<size_t> slices;
  for (size_t slice = 0; slice < state.slices.size(); ++slice) {
    const auto& [tensor, elements, is_frozen] = state.slices[slice];
    if (is_frozen) continue;
    slices.push_back(slice);
    for (const StateField field : fields) {
      entries.push_back(
          {fmt::format("{}.{}", field_name(field), model.tensors[tensor].name), {elements.size()}});
    }
  }
  // Tells other programs how the tensors are encoded: 1 is plain values, and 2 is int8 blocks.
  const char* encoding = state.state_type == DType::int8 ? "2" : "1";
  const SafetensorsLayout layout =
      lay_out_safetensors(entries, state.state_type, {{"format", "pt"}, {"zrun_format_version", encoding}});

  Target target = open(shard_name(state.state_type, state.rank), OpenMode::create, layout.file_bytes);
  Sha256 whole;
  if (whole_hashes_ == WholeHashes::yes) target.whole = &whole;
  write_extent(target, 0, bytes_of(layout.header));
  for (size_t entry = 0; entry < entries.size(); ++entry) {
    write_slice(target, layout.offsets[entry], state, slices[entry / fields.size()],
                fields[entry % fields.size()], state.state_type);
  }
  if (target.whole != nullptr) target.record->set_sha256(whole.finish());
}

StateCopy::StateCopy(const RankState& shape) {
  std::vector<StateField> fields = shape.shard_fields();
  fields.push_back(proto::TensorPart::WEIGHTS);
  for (size_t slice = 0; slice < shape.slices.size(); ++slice) {
    if (shape.slices[slice].is_frozen) continue;  // It never changes, so the save can read it in place.
    for (const StateField field : fields) {
      parts_[{slice, field}].resize(stored_bytes(shape.type_of(field), shape.slices[slice].elements.size()));
    }
  }
}

RankState StateCopy::take(const RankState& live) {
  for (auto& [place, bytes] : parts_) {
    live.copy(place.first, place.second, {0, live.slices[place.first].elements.size()}, bytes);
  }
  RankState copied = live;
  copied.copy = [this, live](size_t slice, StateField field, Range part, std::span<std::byte> bytes) {
    if (live.slices[slice].is_frozen) return live.copy(slice, field, part, bytes);
    const int64_t offset = stored_bytes(live.type_of(field), part.begin);
    std::copy_n(parts_.at({slice, field}).data() + offset, bytes.size(), bytes.data());
  };
  return copied;
}

}  // namespace zrun
