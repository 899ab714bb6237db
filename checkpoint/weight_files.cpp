#include "checkpoint/weight_files.h"

#include <fmt/ranges.h>

#include "checkpoint/model_files.h"
#include "core/json.h"
#include "core/text.h"

namespace zrun {

std::set<std::string> list_weight_files(FileSystem& files, const Path& folder) {
  if (files.exists(folder / single_weights_name)) return {std::string(single_weights_name)};
  const Path index_path = folder / weights_index_name;
  if (!files.exists(index_path)) {
    const bool pickled =
        files.exists(folder / "pytorch_model.bin") || files.exists(folder / "pytorch_model.bin.index.json");
    throw InputError("{} has neither {} nor {}; {}", folder.string(), single_weights_name, weights_index_name,
                     pickled
                         ? "pytorch_model.bin is not supported, so save the model again with save_pretrained"
                         : "add the weights, or set reinit_weights: true to train from scratch");
  }
  const Json index = read_json_object(index_path, 64 * mebi);
  const JsonFields weight_map = JsonFields(index, index_path.string()).object("weight_map");
  std::set<std::string> names;
  for (const auto& entry : index["weight_map"].items()) {
    const Path name = weight_map.text(entry.key());
    if (name != name.filename()) weight_map.reject(entry.key(), "the name of a file in the same folder");
    names.insert(name.string());
  }
  return names;
}

WeightFiles::WeightFiles(FileSystem& files, Path folder, const std::set<std::string>& file_names)
    : folder_(std::move(folder)) {
  for (const std::string& file_name : file_names) {
    const std::shared_ptr<File> file = files.open(folder_ / file_name, OpenMode::read);
    for (auto& [name, stored] : read_safetensors_header(*file, folder_ / file_name)) {
      if (!entries_.emplace(name, Entry{file, std::move(stored)}).second) {
        throw InputError("{} holds {} in two files; download the model again into an empty folder",
                         folder_.string(), in_quotes(name));
      }
    }
  }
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
  const auto& [file, stored] = entries_.at(name);
  expect(first_byte + std::ssize(bytes) <= stored.bytes.size(), "elements inside their tensor");
  file->read_at(stored.bytes.begin + first_byte, bytes);
}

}  // namespace zrun
