#pragma once

#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "compute/cpu/cpu_device.h"

namespace zrun::test {

// A host matrix in double precision, for reference results.
struct Matrix {
  Matrix(int64_t row_count, int64_t column_count)
      : rows(row_count), columns(column_count), values(rows * columns) {}
  double& operator()(int64_t row, int64_t column) { return values[(row * columns) + column]; }
  double operator()(int64_t row, int64_t column) const { return values[(row * columns) + column]; }

  int64_t rows;
  int64_t columns;
  std::vector<double> values;
};

// |got - want| / |want| in the L2 norm, or the absolute error where `want` is zero. NaN fails every
// comparison.
inline double relative_error(const Matrix& got, const Matrix& want) {
  expect(got.values.size() == want.values.size(), "matrices of one size");
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < want.values.size(); ++i) {
    error += std::pow(got.values[i] - want.values[i], 2);
    size += std::pow(want.values[i], 2);
  }
  return std::sqrt(size > 1e-20 ? error / size : error);
}

inline double tolerance(DType type) { return type == DType::bf16 ? 8e-3 : 1e-5; }

// Makes tensors and runs operations on them, through the Device interface alone.
class Workbench {
 public:
  explicit Workbench(int threads = 2, Bf16Matmul bf16_matmul = Bf16Matmul::fastest)
      : device_(make_cpu_device(threads, bf16_matmul)), stream_(device_->make_stream(StreamRole::compute)) {}

  Stream& stream() { return *stream_; }
  void run(const Operation& operation) { stream_->run(operation); }

  Tensor filled(DType type, int64_t rows, int64_t columns, std::span<const float> values) {
    const Tensor tensor = allocate(type, rows, columns);
    std::vector<std::byte> bytes(tensor.bytes());
    encode_floats(type, values, bytes);
    stream_->upload(bytes, tensor);
    return tensor;
  }

  Tensor constant(DType type, int64_t rows, int64_t columns, float value) {
    return filled(type, rows, columns, std::vector(rows * columns, value));
  }

  // Full of NaN, so that an element which is read before it is written shows.
  Tensor unwritten(DType type, int64_t rows, int64_t columns) {
    return constant(type, rows, columns, std::numeric_limits<float>::quiet_NaN());
  }

  Tensor random(DType type, int64_t rows, int64_t columns, float deviation = 1) {
    std::normal_distribution<float> normal(0, deviation);
    std::vector<float> values(rows * columns);
    for (float& value : values) value = normal(generator_);
    return filled(type, rows, columns, values);
  }

  Tensor indices(const std::vector<int32_t>& values) {
    const Tensor tensor = allocate(DType::i32, 1, std::ssize(values));
    stream_->upload(std::as_bytes(std::span(values)), tensor);
    return tensor;
  }

  std::vector<int32_t> random_indices(int64_t count, int64_t bound) {
    std::vector<int32_t> values(count);
    for (int32_t& value : values) value = static_cast<int32_t>(generator_() % bound);
    return values;
  }

  Matrix read(const Tensor& tensor) {
    std::vector<std::byte> bytes(tensor.bytes());
    std::vector<float> values(tensor.elements());
    stream_->download(tensor, bytes);
    decode_floats(tensor.type, bytes, values);
    Matrix matrix(tensor.rows, tensor.columns);
    std::ranges::copy(values, matrix.values.begin());
    return matrix;
  }

  double error(const Tensor& got, const Matrix& want) { return relative_error(read(got), want); }

 private:
  Tensor allocate(DType type, int64_t rows, int64_t columns) {
    memory_.push_back(device_->allocate(rows * columns * element_bytes(type)));
    return Tensor::matrix(memory_.back().get(), type, rows, columns);
  }

  std::unique_ptr<Device> device_;
  std::vector<DeviceMemory> memory_;
  std::unique_ptr<Stream> stream_;
  std::mt19937 generator_{1};
};

}  // namespace zrun::test
