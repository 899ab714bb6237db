#pragma once

#include "core/file_system.h"
#include "core/tensor.h"

namespace zrun {

// A tensor in a file, in any order of its elements.
struct StridedLayout {
  int64_t offset = 0;  // The byte offset of the first element.
  int64_t element_bytes = 0;
  Shape shape;
  Shape strides;  // In elements.
};

// Fills `bytes` with the elements from `first_element` on, in row-major order. It needs at most 1 MiB more.
void read_strided(const File& file, const StridedLayout& layout, int64_t first_element,
                  std::span<std::byte> bytes);

}  // namespace zrun
