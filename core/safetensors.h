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
  std::string stored_type;    // As the file spells it.
  std::optional<DType> type;  // Nothing for a type that zrun does not know.
  Shape shape;
  Range bytes;  // From the start of the file.
};

// As the safetensors library does, checks that the tensors fill the file, without overlaps or gaps.
std::map<std::string, StoredTensor> read_safetensors_header(const File& file, const Path& path);

using NamedTensor = std::pair<std::string, StoredTensor>;

// Everything before the data, for tensors that follow it back to back. Of their `bytes`, only the size
// counts.
std::string make_safetensors_header(std::span<const NamedTensor> tensors,
                                    const std::map<std::string, std::string>& metadata);

struct SafetensorsLayout {
  std::string header;            // Everything before the data.
  std::vector<int64_t> offsets;  // Of each tensor, from the start of the file.
  int64_t file_bytes = 0;
};

// Places tensors of one type back to back, in the order given.
SafetensorsLayout lay_out_safetensors(std::span<const TensorInfo> tensors, DType type,
                                      const std::map<std::string, std::string>& metadata);

}  // namespace zrun
