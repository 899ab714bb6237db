#pragma once

#include <functional>
#include <numeric>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/numbers.h"

namespace zrun {

// A view of a row-major matrix in a device's memory. A vector is one row; a default Tensor is "absent".
struct Tensor {
  std::byte* data = nullptr;
  DType type = DType::f32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;  // Elements from one row to the next.

  static Tensor matrix(void* data, DType type, int64_t rows, int64_t columns) {
    return {static_cast<std::byte*>(data), type, rows, columns, columns};
  }
  static Tensor vector(void* data, DType type, int64_t elements) { return matrix(data, type, 1, elements); }

  explicit operator bool() const { return data != nullptr; }
  int64_t elements() const { return rows * columns; }
  int64_t bytes() const { return stored_bytes(type, elements()); }
  bool contiguous() const { return rows <= 1 || stride == columns; }

  template <class Element>
  Element* row(int64_t index = 0) const {
    return reinterpret_cast<Element*>(data + stored_bytes(type, index * stride));
  }

  Tensor block(Range row_span, Range column_span) const {
    expect(
        row_span.begin >= 0 && row_span.end <= rows && column_span.begin >= 0 && column_span.end <= columns,
        "a view inside its tensor");
    const int64_t block_size = traits_of(type).block_elements;
    expect(block_size == 1 || column_span.begin % block_size == 0, "a view of whole blocks");
    std::byte* first = row<std::byte>(row_span.begin) + stored_bytes(type, column_span.begin);
    return {first, type, row_span.size(), column_span.size(), stride};
  }
  Tensor row_range(Range span) const { return block(span, {0, columns}); }

  // The leading elements, seen in another shape.
  Tensor shaped(int64_t new_rows, int64_t new_columns) const {
    expect(contiguous() && new_rows * new_columns <= elements(), "a shape that fits its buffer");
    return matrix(data, type, new_rows, new_columns);
  }
  Tensor slice(Range span) const { return shaped(1, elements()).block({0, 1}, span); }
};

using Shape = std::vector<int64_t>;

// A tensor's name and shape, as in a model's weight files.
struct TensorInfo {
  std::string name;
  Shape shape;

  int64_t elements() const { return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies{}); }
  bool operator==(const TensorInfo&) const = default;
};

}  // namespace zrun
