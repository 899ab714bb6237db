#pragma once

#include "checkpoint/adapter_files.h"
#include "compute/device.h"

namespace zrun {

// A model's weight files with an adapter added in, a bounded piece at a time. It knows no architecture.
class MergedWeights {
 public:
  // Throws an InputError unless every tensor of the adapter has its place. `files` and `adapter` must outlive
  // it.
  MergedWeights(FileSystem& files, Path model_folder, const AdapterFiles& adapter, int threads);

  const WeightFiles& model() const { return model_; }
  const std::map<std::string, int64_t>& file_sizes() const { return file_sizes_; }
  // The text of the index, for a model that has one.
  std::optional<std::string> index_json() const;

  // The file keeps the header, and so the size, of the model's.
  void write(const std::string& file_name, File& out,
             const std::function<void(int64_t bytes)>& advance) const;

 private:
  void require_place(const std::string& tensor, const Shape& shape, bool head_is_tied) const;
  void write_tensor(const std::string& name, const StoredTensor& stored, File& out,
                    const std::function<void(int64_t bytes)>& advance) const;
  std::vector<float> read_adapter(const std::string& name, Range elements) const;

  FileSystem& files_;
  Path folder_;
  const AdapterFiles& adapter_;
  WeightFiles model_;
  std::map<std::string, int64_t> file_sizes_;
  std::map<std::string, std::string> modules_by_weight_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace zrun
