#include "checkpoint/torch/strided_reader.h"

#include <cstring>

namespace zrun {
namespace {

class StridedReader {
 public:
  StridedReader(const File& file, const StridedLayout& layout)
      : file_(file), layout_(layout), width_(layout.element_bytes), row_major_(layout.shape.size(), 1) {
    for (int64_t axis = std::ssize(row_major_) - 2; axis >= 0; --axis) {
      row_major_[axis] = row_major_[axis + 1] * layout.shape[axis + 1];
    }
  }

  // A run of elements is a few rectangular blocks: the rest of a row, whole rows, and the start of a row.
  void read(Range elements, std::byte* out) {
    for (int64_t first = elements.begin; first < elements.end;) {
      Shape sizes = layout_.shape;
      size_t axis = 0;
      while (first % row_major_[axis] != 0 || row_major_[axis] > elements.end - first) sizes[axis++] = 1;
      sizes[axis] = std::min(sizes[axis] - index_of(first, axis), (elements.end - first) / row_major_[axis]);
      int64_t stored = 0;
      for (size_t each = 0; each < sizes.size(); ++each) {
        stored += index_of(first, each) * layout_.strides[each];
      }
      read_block(stored, sizes, out + ((first - elements.begin) * width_));
      first += sizes[axis] * row_major_[axis];
    }
  }

 private:
  int64_t index_of(int64_t element, size_t axis) const {
    return element / row_major_[axis] % layout_.shape[axis];
  }

  // Halves the block until one read gives it without much else.
  void read_block(int64_t stored, Shape& sizes, std::byte* out) {
    int64_t span = 1;
    int64_t count = 1;
    size_t widest = 0;
    const auto reach = [&](size_t axis) { return (sizes[axis] - 1) * layout_.strides[axis]; };
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      span += reach(axis);
      count *= sizes[axis];
      if (reach(axis) > reach(widest)) widest = axis;
    }
    if (span * width_ <= std::clamp(4 * count * width_, 4 * kibi, mebi)) {
      buffer_.resize(span * width_);
      file_.read_at(layout_.offset + (stored * width_), buffer_);
      return gather(buffer_.data(), sizes, 0, out);
    }
    const int64_t whole = sizes[widest];
    const int64_t half = sizes[widest] = whole / 2;
    read_block(stored, sizes, out);
    sizes[widest] = whole - half;
    read_block(stored + (half * layout_.strides[widest]), sizes, out + (half * row_major_[widest] * width_));
    sizes[widest] = whole;
  }

  void gather(const std::byte* in, const Shape& sizes, size_t axis, std::byte* out) const {
    if (axis == sizes.size()) {
      std::memcpy(out, in, width_);
      return;
    }
    for (int64_t index = 0; index < sizes[axis]; ++index) {
      gather(in + (index * layout_.strides[axis] * width_), sizes, axis + 1,
             out + (index * row_major_[axis] * width_));
    }
  }

  const File& file_;
  const StridedLayout& layout_;
  int64_t width_;
  Shape row_major_;  // The strides of the result.
  std::vector<std::byte> buffer_;
};

}  // namespace

void read_strided(const File& file, const StridedLayout& layout, int64_t first_element,
                  std::span<std::byte> bytes) {
  expect(!layout.shape.empty() && std::ssize(bytes) % layout.element_bytes == 0,
         "whole elements of an array");
  StridedReader(file, layout)
      .read({first_element, first_element + (std::ssize(bytes) / layout.element_bytes)}, bytes.data());
}

}  // namespace zrun
