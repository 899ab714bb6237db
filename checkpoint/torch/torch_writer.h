#pragma once

#include "checkpoint/torch/pickle_writer.h"
#include "checkpoint/torch/zip.h"
#include "core/tensor.h"

namespace zrun {

// Streams a file that torch.load reads: first the tensors, then the pickle that refers to them.
class TorchWriter {
 public:
  TorchWriter(std::unique_ptr<File> empty_file, std::string archive_name);

  // Starts a tensor of fp32 or bf16, which append() must fill. The result may be used many times.
  Pickled begin_tensor(DType type, const Shape& shape);
  void append(std::span<const float> values);

  // Syncs the file.
  void finish(const Pickled& root);

 private:
  void begin_entry(std::string_view name);

  std::unique_ptr<File> file_;
  ZipWriter zip_;
  std::string archive_name_;
  int64_t storages_ = 0;
  DType type_ = DType::f32;
  int64_t missing_elements_ = 0;
};

}  // namespace zrun
