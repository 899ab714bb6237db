#include "checkpoint/checkpoint_reader.h"

#include <fmt/ranges.h>

#include "core/hash.h"
#include "core/random.h"
#include "core/text.h"

namespace zrun {
namespace {

constexpr int64_t max_manifest_bytes = 1 * gibi;

DType type_of(const proto::TensorPart& part) {
  return part.type() == proto::TensorPart::BF16 ? DType::bf16 : DType::f32;
}

Range elements_of(const proto::Extent& extent) {
  return Range{0, extent.size() / element_bytes(type_of(extent.part()))}.shifted(
      extent.part().first_element());
}

}  // namespace

CheckpointReader::CheckpointReader(FileSystem& files, Path folder)
    : files_(files), folder_(std::move(folder)) {
  const Path path = folder_ / manifest_name;
  if (!files.exists(path)) {
    throw InputError("{} {}; name a checkpoint-STEP folder that zrun wrote", folder_.string(),
                     files.exists(folder_) ? "has no manifest.pb" : "does not exist");
  }
  manifest_ = decode_manifest(read_file(files, path, max_manifest_bytes), path);
  for (const proto::FileRecord& file : manifest_.files()) index_file(file);
}

void CheckpointReader::reject(const Path& path, std::string_view fault) const {
  throw InputError("{} {}; copy it again, or resume from another checkpoint", (folder_ / path).string(),
                   fault);
}

void CheckpointReader::index_file(const proto::FileRecord& file) {
  if (Path(file.name()) != Path(file.name()).filename()) {
    reject(manifest_name, "names a file outside its folder");
  }
  bool holds_state = false;
  for (const proto::Extent& extent : file.extents()) {
    if (extent.offset() < 0 || extent.size() < 0 || extent.offset() > file.size() ||
        extent.size() > file.size() - extent.offset()) {
      reject(manifest_name, "has an extent outside its file");
    }
    if (!extent.has_part()) continue;
    const proto::TensorPart& part = extent.part();
    if (part.tensor() < 0 || part.tensor() >= manifest_.tensors_size() || part.first_element() < 0 ||
        part.first_element() > max_tensor_elements ||
        (part.type() != proto::TensorPart::FP32 && part.type() != proto::TensorPart::BF16)) {
      reject(manifest_name, "has a part of an unknown tensor or type");
    }
    parts_[{manifest_.tensors(part.tensor()).name(), part.field()}][part.first_element()] = {&file, &extent};
    holds_state = true;
  }
  if (!holds_state) return;
  if (!files_.exists(folder_ / file.name())) reject(file.name(), "is missing");
  if (const int64_t size = files_.open(folder_ / file.name(), OpenMode::read)->size(); size != file.size()) {
    reject(file.name(),
           fmt::format("{}: it has {} bytes, not {}", size < file.size() ? "is truncated" : "is too long",
                       format_count(size), format_count(file.size())));
  }
}

void CheckpointReader::require(std::span<const TensorInfo> tensors) const {
  const auto refuse = [&](const std::string& difference) {
    throw InputError(
        "{} is of another model than base_model: {}; set base_model to the one that it was trained from",
        folder_.string(), difference);
  };
  std::map<std::string, Shape> saved;
  for (const proto::TensorRecord& tensor : manifest_.tensors()) {
    saved[tensor.name()] = Shape(tensor.shape().begin(), tensor.shape().end());
  }
  for (const TensorInfo& tensor : tensors) {
    const auto match = saved.extract(tensor.name);
    if (match.empty()) refuse("it lacks " + tensor.name);
    if (match.mapped() != tensor.shape) {
      refuse(fmt::format("{} is {}, not {}", tensor.name, match.mapped(), tensor.shape));
    }
  }
  if (!saved.empty()) refuse("it also has " + in_quotes(saved.begin()->first));
}

std::span<const std::byte> CheckpointReader::load(Located place) {
  const auto [record, extent] = place;
  if (loaded_extent_ == extent) return loaded_bytes_;
  loaded_extent_ = nullptr;
  const auto file = files_.open(folder_ / record->name(), OpenMode::read);
  if (file->size() < record->size()) reject(record->name(), "is truncated");
  loaded_bytes_.resize(extent->size());
  file->read_at(extent->offset(), loaded_bytes_);
  if (sha256(loaded_bytes_) != extent->sha256()) {
    reject(record->name(), fmt::format("is damaged between bytes {} and {}", format_count(extent->offset()),
                                       format_count(extent->offset() + extent->size())));
  }
  loaded_extent_ = extent;
  return loaded_bytes_;
}

void CheckpointReader::read(const std::string& tensor, StateField field, int64_t first_element,
                            std::span<float> values) {
  if (field == proto::TensorPart::MASTER && !parts_.contains({tensor, field})) {
    field = proto::TensorPart::WEIGHTS;
  }
  const std::map<int64_t, Located>& parts = parts_[{tensor, field}];
  while (!values.empty()) {
    const auto part = std::make_reverse_iterator(parts.upper_bound(first_element));
    if (part == parts.rend() || elements_of(*part->second.extent).end <= first_element) {
      reject(manifest_name, fmt::format("lacks part of the {} of {}", field_name(field), tensor));
    }
    const Range stored = elements_of(*part->second.extent);
    const DType type = type_of(part->second.extent->part());
    const int64_t count = std::min(stored.end - first_element, std::ssize(values));
    decode_floats(
        type,
        load(part->second)
            .subspan((first_element - stored.begin) * element_bytes(type), count * element_bytes(type)),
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
