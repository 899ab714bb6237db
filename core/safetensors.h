#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/file_system.h"
#include "core/tensor.h"

namespace zrun {

struct StoredTensor {
  std::string stored_type;    // The dtype string in the file.
  std::optional<DType> type;  // Empty for a dtype that zrun does not support.
  Shape shape;
  Range bytes;  // From the start of the file.
};

// As the safetensors library does, checks that the tensors fill the file, without overlaps or gaps.
std::map<std::string, StoredTensor> read_safetensors_header(const File& file, const Path& path);

using NamedTensor = std::pair<std::string, StoredTensor>;

// Returns the header of a file that stores these tensors back to back. Only the size of `bytes` is used.
std::string make_safetensors_header(std::span<const NamedTensor> tensors,
                                    const std::map<std::string, std::string>& metadata);

struct SafetensorsLayout {
  std::string header;            // Everything before the data.
  std::vector<int64_t> offsets;  // Where each tensor starts in the file.
  int64_t file_bytes = 0;
};

// Places tensors of one type back to back, in the order given.
SafetensorsLayout lay_out_safetensors(std::span<const TensorInfo> tensors, DType type,
                                      const std::map<std::string, std::string>& metadata);

}  // namespace zrun
