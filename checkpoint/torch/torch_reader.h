#pragma once

#include <map>

#include "checkpoint/torch/strided_reader.h"
#include "checkpoint/torch/torch_format.h"
#include "checkpoint/torch/zip.h"
#include "core/tensor.h"

namespace zrun {

// Where consecutive floats start in a file.
struct StoredFloats {
  int64_t offset = 0;
  DType type = DType::f32;
};

struct TorchTensor {
  StoredFloats values;
  Shape shape;
  int64_t elements = 0;
  const ZipEntry* storage = nullptr;
};

// Any view of a storage.
struct TorchView {
  const StorageClass* type = nullptr;
  StridedLayout layout;
  int64_t elements = 0;
  bool is_contiguous = true;
  const ZipEntry* storage = nullptr;
};

// Whether a file must have CRCs. The legacy format has none, and torch.save can be told to omit them.
enum class Crcs { required, optional };

// A file that torch.save wrote. Whatever is wrong with it is an InputError that names its path.
class TorchReader {
 public:
  // Checks the zip headers and the pickle's CRC, but reads no storage. `file` must outlive the reader.
  TorchReader(const File& file, Path path, Crcs crcs = Crcs::required);

  const Path& path() const { return path_; }
  // The folder that holds all entries: usually the stem of the name under which the file was saved.
  const std::string& archive_name() const { return archive_name_; }
  const PickleValue& root() const { return pickle_.root(); }

  bool has_crcs() const { return has_crcs_; }

  // Returns nullopt unless `value` is a dense tensor of one of the storage_classes.
  std::optional<TorchView> view(const PickleValue& value) const;

  // Returns nullopt unless `value` is an fp32, bf16 or fp16 tensor. Throws if it is not contiguous.
  std::optional<TorchTensor> tensor(const PickleValue& value) const;

  // A Python number, or a tensor of one element, whose CRC is checked.
  std::optional<double> number(const PickleValue& value) const;

  // These throw if `value` is something else. `what` names it.
  Shape shape(const PickleValue& value, std::string_view what) const;
  int64_t count(const PickleValue& value, std::string_view what) const;
  [[noreturn]] void reject_value(std::string_view what) const;

 private:
  std::string read_pickle(Crcs crcs);
  const ZipEntry& entry(std::string_view name) const;

  const File& file_;
  Path path_;
  std::string archive_name_;
  std::map<std::string, ZipEntry, std::less<>> entries_;
  bool is_legacy_;
  bool has_crcs_ = false;
  Pickle pickle_;
};

}  // namespace zrun
