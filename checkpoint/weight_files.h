#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <span>

#include "checkpoint/quantized_tensor.h"
#include "checkpoint/torch/strided_reader.h"
#include "checkpoint/torch/zip.h"
#include "core/safetensors.h"

namespace zrun {

// As in transformers, every other weight file is one that torch.save wrote.
inline bool is_safetensors(std::string_view file_name) { return file_name.ends_with(".safetensors"); }

// The tensors in some files of a folder. Only what is asked for is read.
class WeightFiles {
 public:
  WeightFiles(FileSystem& files, Path folder, std::set<std::string> file_names);

  // Throws unless every tensor is there in its shape and in a float type.
  void require(std::span<const TensorInfo> tensors) const;
  std::vector<std::string> names() const;
  std::map<std::string, Shape> shapes() const;
  // Null if there is no such tensor.
  const StoredTensor* find(const std::string& name) const;
  const std::string& file_of(const std::string& name) const { return entries_.at(name).file_name; }
  // Throws an InputError if the new name is taken.
  void rename(const std::string& name, const std::string& new_name);
  // Changes the tensor's first dimension. From then on, `reader` supplies its bytes, as read_bytes() would.
  using ByteReader = std::function<void(int64_t first_byte, std::span<std::byte> bytes)>;
  void set_rows(const std::string& name, int64_t rows, ByteReader reader);

  void erase(const std::string& name) { entries_.erase(name); }
  // From now on the tensor looks like `unpacked`, and reading it dequantizes.
  void present_quantized(const std::string& name, StoredTensor unpacked, QuantizedTensor quantized);
  // Null unless the tensor is stored quantized.
  const QuantizedTensor* quantized(const std::string& name) const {
    return entries_.at(name).quantized.get();
  }

  // The next four methods are thread-safe.
  void read(const std::string& name, int64_t first_element, std::span<float> values) const;
  // Whole elements in their stored type and in row-major order, from this byte of the tensor on.
  void read_bytes(const std::string& name, int64_t first_byte, std::span<std::byte> bytes) const;
  // Compares the values of two floating-point tensors.
  bool are_equal(const std::string& one, const std::string& other) const;
  // Throws an InputError if a CRC fails. Of the tensors that share a storage, one checks it for all.
  void check_crc(const std::string& name) const;

  const Path& folder() const { return folder_; }
  const std::set<std::string>& file_names() const { return file_names_; }

 private:
  struct Entry {
    std::shared_ptr<File> file;
    std::string file_name;
    StoredTensor stored;
    std::optional<StridedLayout> strided;  // Set if the tensor is not contiguous.
    std::optional<ZipEntry> storage;       // Set on the one tensor that checks a shared storage's CRC.
    std::shared_ptr<const QuantizedTensor> quantized;
    ByteReader resized;  // Set by set_rows().
  };

  void add(const std::string& name, Entry entry);
  void add_state_dict(const std::shared_ptr<File>& file, const std::string& file_name);

  Path folder_;
  std::set<std::string> file_names_;
  std::map<std::string, Entry> entries_;
};

}  // namespace zrun
