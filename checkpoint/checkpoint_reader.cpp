#include "checkpoint/checkpoint_reader.h"

#include "checkpoint/listed_file.h"
#include "core/random.h"
#include "core/text.h"

namespace zrun {
namespace {

DType known_type(const proto::Extent& extent) { return type_of(extent.part()).value_or(DType::f32); }

Range elements_of(const proto::Extent& extent) {
  const TypeTraits& traits = traits_of(known_type(extent));
  const int64_t blocks = extent.size() / traits.block_bytes;
  return Range{0, blocks * traits.block_elements}.shifted(extent.part().first_element());
}

void decode_from(DType type, std::span<const std::byte> bytes, int64_t first_element,
                 std::span<float> values) {
  const int64_t skipped =
      first_element % traits_of(type).block_elements;  // Only whole blocks can be decoded.
  const int64_t count = skipped + std::ssize(values);
  bytes = bytes.subspan(stored_bytes(type, first_element - skipped), stored_bytes(type, count));
  if (skipped == 0) return decode_floats(type, bytes, values);
  std::vector<float> whole(count);
  decode_floats(type, bytes, whole);
  std::ranges::copy(std::span(whole).subspan(skipped), values.begin());
}

Damage::Place kind_of(std::string_view file, const proto::Extent& extent) {
  if (extent.has_part()) return Damage::Place::state;
  return file.ends_with(".safetensors") ? Damage::Place::header : Damage::Place::companion;
}

}  // namespace

CheckpointReader::CheckpointReader(FileSystem& files, Path folder)
    : files_(files), folder_(std::move(folder)) {
  const Path path = folder_ / manifest_name;
  if (!files.exists(path)) {
    throw InputError("{} {}; name a checkpoint folder that zrun or DeepSpeed wrote", folder_.string(),
                     files.exists(folder_) ? "has no manifest.pb" : "does not exist");
  }
  manifest_ = read_manifest(files, folder_);
  for (const proto::FileRecord& file : manifest_.files()) index_file(file);
  for (const proto::TensorRecord& tensor : manifest_.tensors()) {
    if (tensor.frozen()) frozen_.insert(tensor.name());
  }
}

void CheckpointReader::reject(const Path& path, std::string_view problem) const {
  throw InputError("{} {}; copy it again, or resume from another checkpoint", (folder_ / path).string(),
                   problem);
}

void CheckpointReader::index_file(const proto::FileRecord& file) {
  bool holds_state = false;
  for (const proto::Extent& extent : file.extents()) {
    if (!extent.has_part()) continue;
    const proto::TensorPart& part = extent.part();
    if (part.tensor() < 0 || part.tensor() >= manifest_.tensors_size() || part.first_element() < 0 ||
        part.first_element() > max_tensor_elements || !type_of(part)) {
      reject(manifest_name, "has a part of an unknown tensor or type");
    }
    parts_[{manifest_.tensors(part.tensor()).name(), part.field()}][part.first_element()] = {&file, &extent};
    holds_state = true;
  }
  if (!holds_state) return;
  const ListedFile listed(files_, folder_, file);
  if (const ListedFile::Problem& problem = listed.problem()) reject(file.name(), *problem);
}

std::optional<std::string> CheckpointReader::try_to_load(Located place) {
  loaded_extent_ = nullptr;
  ListedFile::Problem problem = ListedFile(files_, folder_, *place.file).read(*place.extent, loaded_bytes_);
  if (!problem) loaded_extent_ = place.extent;
  return problem;
}

std::span<const std::byte> CheckpointReader::load(Located place) {
  if (loaded_extent_ == place.extent) return loaded_bytes_;
  if (const std::optional<std::string> problem = try_to_load(place)) reject(place.file->name(), *problem);
  return loaded_bytes_;
}

std::vector<Damage> CheckpointReader::verify(const Verification& how) {
  std::vector<Located> places;
  for (const proto::FileRecord& file : manifest_.files()) {
    for (const proto::Extent& extent : file.extents()) {
      if (how.scope == Verification::Scope::all || !extent.has_part()) places.push_back({&file, &extent});
    }
  }
  const std::span own = std::span(places)
                            .first(places.size() * (how.share + 1) / how.shares)
                            .subspan(places.size() * how.share / how.shares);
  int64_t total_bytes = 0;
  for (const Located& place : own) total_bytes += place.extent->size();

  std::map<std::string, Damage> worst;
  int64_t done_bytes = 0;
  for (const Located& place : own) {
    const std::string& name = place.file->name();
    const Damage::Place kind = kind_of(name, *place.extent);
    const auto known = worst.find(name);
    if (known == worst.end() || kind < known->second.place) {
      try {
        if (const std::optional<std::string> problem = try_to_load(place)) {
          worst[name] = {kind, fmt::format("{} {}", (folder_ / name).string(), *problem)};
        }
      } catch (const InputError& error) {
        worst[name] = {kind, error.what()};
      }
    }
    how.progress(done_bytes += place.extent->size(), total_bytes);
  }
  std::vector<Damage> damages;
  damages.reserve(worst.size());
  for (auto& entry : worst) damages.push_back(std::move(entry.second));
  return damages;
}

void CheckpointReader::read(const std::string& tensor, StateField field, int64_t first_element,
                            std::span<float> values) {
  if (field == proto::TensorPart::MASTER && !parts_.contains({tensor, field})) {
    field = proto::TensorPart::WEIGHTS;
  }
  const std::map<int64_t, Located>& parts = parts_[{tensor, field}];
  if (parts.empty() && field != proto::TensorPart::WEIGHTS && frozen_.contains(tensor)) {
    std::ranges::fill(values, 0);
    return;
  }
  while (!values.empty()) {
    const auto part = std::make_reverse_iterator(parts.upper_bound(first_element));
    if (part == parts.rend() || elements_of(*part->second.extent).end <= first_element) {
      reject(manifest_name, fmt::format("lacks part of the {} of {}", field_name(field), tensor));
    }
    const Range stored = elements_of(*part->second.extent);

    const int64_t count = std::min(stored.end - first_element, std::ssize(values));
    decode_from(known_type(*part->second.extent), load(part->second), first_element - stored.begin,
                values.first(count));
    values = values.subspan(count);
    first_element += count;
  }
}

std::string CheckpointReader::read_whole_file(std::string_view name) {
  for (const proto::FileRecord& file : manifest_.files()) {
    if (file.name() != name || file.extents_size() != 1) continue;
    const std::span<const std::byte> bytes = load({&file, &file.extents(0)});
    return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
  }
  reject(manifest_name, fmt::format("does not list {}", name));
}

}  // namespace zrun
