#pragma once

#include <map>
#include <memory>
#include <set>
#include <span>

#include "core/safetensors.h"

namespace zrun {

// The names of the files in which a model folder keeps its weights.
std::set<std::string> list_weight_files(FileSystem& files, const Path& folder);

// The weights in a Hugging Face folder, in one safetensors file or many. Only what is asked for is read.
class WeightFiles {
 public:
  WeightFiles(FileSystem& files, const Path& folder)
      : WeightFiles(files, folder, list_weight_files(files, folder)) {}
  WeightFiles(FileSystem& files, Path folder, const std::set<std::string>& file_names);

  // Throws unless every tensor is there in its shape and in a float type.
  void require(std::span<const TensorInfo> tensors) const;
  std::vector<std::string> names() const;
  // Null if there is no such tensor.
  const StoredTensor* find(const std::string& name) const;

  void read(const std::string& name, int64_t first_element, std::span<float> values) const;
  // As they are stored, from this byte of the tensor on. Any thread may call it.
  void read_bytes(const std::string& name, int64_t first_byte, std::span<std::byte> bytes) const;

  const Path& folder() const { return folder_; }

 private:
  struct Entry {
    std::shared_ptr<File> file;
    StoredTensor stored;
  };

  Path folder_;
  std::map<std::string, Entry> entries_;
};

}  // namespace zrun
