#include "checkpoint/weight_files.h"

#include <fmt/ranges.h>

#include "checkpoint/torch/torch_reader.h"
#include "checkpoint/torch/zip.h"
#include "core/file_operations.h"
#include "core/text.h"

namespace zrun {

WeightFiles::WeightFiles(FileSystem& files, Path folder, std::set<std::string> file_names)
    : folder_(std::move(folder)), file_names_(std::move(file_names)) {
  for (const std::string& file_name : file_names_) {
    const std::shared_ptr<File> file = files.open(folder_ / file_name, OpenMode::read);
    refuse_lfs_pointer(read_head(*file, kibi), folder_ / file_name);
    if (!is_safetensors(file_name)) {
      add_state_dict(file, file_name);
      continue;
    }
    for (auto& [name, stored] : read_safetensors_header(*file, folder_ / file_name)) {
      add(name, {file, file_name, std::move(stored)});
    }
  }
}

void WeightFiles::add(const std::string& name, Entry entry) {
  if (entries_.emplace(name, std::move(entry)).second) return;
  throw InputError("{} holds {} twice; download the model again into an empty folder", folder_.string(),
                   in_quotes(name));
}

void WeightFiles::add_state_dict(const std::shared_ptr<File>& file, const std::string& file_name) {
  const TorchReader reader(*file, folder_ / file_name, Crcs::optional);
  const auto refuse = [&](std::string_view problem) {
    throw InputError("{} {}; load it with PyTorch, and save the model with save_pretrained",
                     printable_line(reader.path().string()), problem);
  };
  if (reader.root().kind != PickleValue::Kind::dict && reader.root().entries().empty()) {
    refuse("holds no state dict, and zrun runs no code from a pickle");
  }
  std::set<const ZipEntry*> storages;
  for (const auto& [key, value] : reader.root().entries()) {
    const std::optional<TorchView> view = reader.view(value);
    if (!view || key.kind != PickleValue::Kind::text || key.text.size() > kibi ||
        find_invalid_utf8(key.text)) {
      return refuse(fmt::format("holds {}, which is not a plain tensor", in_quotes(key.text)));
    }
    const StridedLayout& layout = view->layout;
    Entry entry{file,
                file_name,
                {std::string(view->type->safetensors_type), view->type->float_type, layout.shape,
                 Range{0, view->elements * layout.element_bytes}.shifted(layout.offset)}};
    if (!view->is_contiguous) entry.strided = layout;
    if (reader.has_crcs() && storages.insert(view->storage).second) entry.storage = *view->storage;
    add(std::string(key.text), std::move(entry));
  }
}

void WeightFiles::rename(const std::string& name, const std::string& new_name) {
  add(new_name, std::move(entries_.extract(name).mapped()));
}

void WeightFiles::present_quantized(const std::string& name, StoredTensor unpacked,
                                    QuantizedTensor quantized) {
  Entry& entry = entries_.at(name);
  entry.stored = std::move(unpacked);
  entry.quantized = std::make_shared<const QuantizedTensor>(std::move(quantized));
}

void WeightFiles::set_rows(const std::string& name, int64_t rows, ByteReader reader) {
  Entry& entry = entries_.at(name);
  StoredTensor& stored = entry.stored;
  stored.bytes.end = stored.bytes.begin + (stored.bytes.size() / stored.shape[0] * rows);
  stored.shape[0] = rows;
  entry.resized = std::move(reader);
}

void WeightFiles::require(std::span<const TensorInfo> tensors) const {
  for (const TensorInfo& tensor : tensors) {
    const auto entry = entries_.find(tensor.name);
    if (entry == entries_.end()) {
      throw InputError("the weights in {} lack {}; check that config.json belongs to them", folder_.string(),
                       tensor.name);
    }
    const StoredTensor& stored = entry->second.stored;
    if (stored.type.value_or(DType::i32) == DType::i32) {
      throw InputError("{} in {} has the type {}, which is not supported; use F32, BF16 or F16 weights",
                       tensor.name, folder_.string(), in_quotes(stored.stored_type));
    }
    if (stored.shape != tensor.shape) {
      throw InputError(
          "{} in {} has the shape {}, but config.json gives {}; check that it belongs to these weights",
          tensor.name, folder_.string(), stored.shape, tensor.shape);
    }
  }
}

std::vector<std::string> WeightFiles::names() const {
  std::vector<std::string> names;
  names.reserve(entries_.size());
  for (const auto& entry : entries_) names.push_back(entry.first);
  return names;
}

std::map<std::string, Shape> WeightFiles::shapes() const {
  std::map<std::string, Shape> shapes;
  for (const auto& [name, entry] : entries_) shapes[name] = entry.stored.shape;
  return shapes;
}

const StoredTensor* WeightFiles::find(const std::string& name) const {
  const auto entry = entries_.find(name);
  return entry == entries_.end() ? nullptr : &entry->second.stored;
}

void WeightFiles::read(const std::string& name, int64_t first_element, std::span<float> values) const {
  const DType type = entries_.at(name).stored.type.value_or(DType::i32);
  std::vector<std::byte> bytes(values.size() * element_bytes(type));
  read_bytes(name, first_element * element_bytes(type), bytes);
  decode_floats(type, bytes, values);
}

void WeightFiles::read_bytes(const std::string& name, int64_t first_byte, std::span<std::byte> bytes) const {
  const Entry& entry = entries_.at(name);
  expect(first_byte + std::ssize(bytes) <= entry.stored.bytes.size(), "elements inside their tensor");
  if (entry.quantized) {
    const DType type = entry.stored.type.value_or(DType::f32);
    std::vector<float> values(bytes.size() / element_bytes(type));
    entry.quantized->read(first_byte / element_bytes(type), values);
    return encode_floats(type, values, bytes);
  }
  if (entry.resized) return entry.resized(first_byte, bytes);
  if (!entry.strided) return entry.file->read_at(entry.stored.bytes.begin + first_byte, bytes);
  read_strided(*entry.file, *entry.strided, first_byte / entry.strided->element_bytes, bytes);
}

bool WeightFiles::are_equal(const std::string& one, const std::string& other) const {
  const Entry& first = entries_.at(one);
  const Entry& second = entries_.at(other);
  if (first.stored.shape != second.stored.shape) return false;
  if (first.file == second.file && first.stored.bytes == second.stored.bytes && !first.strided &&
      !second.strided) {
    return true;
  }
  bool is_equal = true;
  std::vector<float> values;
  std::vector<float> other_values;
  for_each_chunk({0, TensorInfo{.shape = first.stored.shape}.elements()}, 256 * kibi, [&](Range piece) {
    if (!is_equal) return;
    values.resize(piece.size());
    other_values.resize(piece.size());
    read(one, piece.begin, values);
    read(other, piece.begin, other_values);
    is_equal = values == other_values;
  });
  return is_equal;
}

void WeightFiles::check_crc(const std::string& name) const {
  const Entry& entry = entries_.at(name);
  if (entry.storage) check_zip_entry(*entry.file, folder_ / entry.file_name, *entry.storage, [](int64_t) {});
}

}  // namespace zrun
