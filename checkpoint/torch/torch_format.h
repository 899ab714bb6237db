#pragma once

#include <array>

#include "checkpoint/torch/pickle_reader.h"
#include "checkpoint/torch/zip.h"

namespace zrun {

// A class in module `torch` that names the type of a storage.
struct StorageClass {
  std::string_view name;
  std::string_view safetensors_type;
  int64_t element_bytes = 0;
  std::optional<DType> float_type;  // Set for the floating-point types that zrun supports.
};

inline constexpr auto storage_classes =
    std::to_array<StorageClass>({{"FloatStorage", "F32", 4, DType::f32},
                                 {"BFloat16Storage", "BF16", 2, DType::bf16},
                                 {"HalfStorage", "F16", 2, DType::f16},
                                 {"DoubleStorage", "F64", 8},
                                 {"LongStorage", "I64", 8},
                                 {"IntStorage", "I32", 4},
                                 {"ShortStorage", "I16", 2},
                                 {"CharStorage", "I8", 1},
                                 {"ByteStorage", "U8", 1},
                                 {"BoolStorage", "BOOL", 1}});

// Null if `global` is none of them.
inline const StorageClass* find_storage_class(const PickleValue& global) {
  const auto* found = std::ranges::find_if(
      storage_classes, [&](const StorageClass& type) { return global.is_global("torch", type.name); });
  return found == storage_classes.end() ? nullptr : found;
}

// The legacy format is what torch.save wrote before PyTorch 1.6, and still writes if asked: three small
// pickles, the pickle of the object, one of its storages' keys, and then each storage after its count of
// elements.
bool has_legacy_format(const File& file);

// Bytes that start with the object's pickle.
std::string read_legacy_pickle(const File& file, const Path& path);

// The storages, under the names that they would have in an archive. They have no CRCs.
std::vector<ZipEntry> find_legacy_storages(const File& file, const Path& path, const Pickle& object);

}  // namespace zrun
