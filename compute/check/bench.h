#pragma once

#include <limits>
#include <numbers>
#include <vector>

#include "compute/device.h"

namespace zrun::check {

// A host matrix in double precision.
struct Matrix {
  Matrix(int64_t row_count, int64_t column_count)
      : rows(row_count), columns(column_count), values(rows * columns) {}
  double& operator()(int64_t row, int64_t column) { return values[(row * columns) + column]; }
  double operator()(int64_t row, int64_t column) const { return values[(row * columns) + column]; }

  int64_t rows;
  int64_t columns;
  std::vector<double> values;
};

// A device with one stream. Makes tensors, each an allocation of its own, and runs operations on them.
class Bench {
 public:
  explicit Bench(Device& device) : device_(&device), stream_(device.make_stream(StreamRole::compute)) {}
  explicit Bench(std::unique_ptr<Device> device) : Bench(*device) { owned_device_ = std::move(device); }

  Device& device() { return *device_; }
  Stream& stream() { return *stream_; }
  void run(const Operation& operation) { stream_->run(operation); }

  // Waits for the stream, frees every tensor, and reseeds the random numbers.
  void clear() {
    stream_->synchronize();
    memory_.clear();
    draws_ = 0;
  }

  Tensor allocate(DType type, int64_t rows, int64_t columns) {
    memory_.push_back(device_->allocate(stored_bytes(type, std::max<int64_t>(rows * columns, 1))));
    return Tensor::matrix(memory_.back().get(), type, rows, columns);
  }

  Tensor uploaded(DType type, int64_t rows, int64_t columns, std::span<const std::byte> bytes) {
    const Tensor tensor = allocate(type, rows, columns);
    stream_->upload(bytes, tensor);
    return tensor;
  }

  Tensor filled(DType type, int64_t rows, int64_t columns, std::span<const float> values) {
    std::vector<std::byte> bytes(stored_bytes(type, rows * columns));
    encode_floats(type, values, bytes);
    return uploaded(type, rows, columns, bytes);
  }

  Tensor constant(DType type, int64_t rows, int64_t columns, float value) {
    return filled(type, rows, columns, std::vector(rows * columns, value));
  }

  // Filled with NaN, which exposes any read of an element before it is written.
  Tensor unwritten(DType type, int64_t rows, int64_t columns) {
    return constant(type, rows, columns, std::numeric_limits<float>::quiet_NaN());
  }

  Tensor random(DType type, int64_t rows, int64_t columns, float deviation = 1) {
    return filled(type, rows, columns, random_values(rows * columns, deviation));
  }

  // Drawn on the device, which is far quicker for a large one, but not the same on every device.
  Tensor normal(DType type, int64_t rows, int64_t columns, float deviation = 1) {
    const Tensor tensor = allocate(type, rows, columns);
    // The key includes the column count, so that another bench's n-th tensor of another shape is unrelated.
    run(op::RandomNormal{tensor.shaped(1, tensor.elements()), deviation,
                         mix64(extend_key(key + columns, draws_++))});
    return tensor;
  }

  Tensor indices(const std::vector<int32_t>& values) {
    return uploaded(DType::i32, 1, std::ssize(values), std::as_bytes(std::span(values)));
  }

  // Each is a sum of four uniform numbers: close to normal, and far cheaper.
  std::vector<float> random_values(int64_t count, float deviation = 1) {
    constexpr int64_t mean = 2 * int64_t{0xffff};
    const float scale = deviation * std::numbers::sqrt3_v<float> / 0x10000;
    std::vector<float> values(count);
    for (float& value : values) {
      const auto [first, second] = random_bits(key, draws_++);
      const int64_t sum = (first >> 16) + (first & 0xffffU) + (second >> 16) + (second & 0xffffU);
      value = static_cast<float>(sum - mean) * scale;
    }
    return values;
  }

  std::vector<int32_t> random_indices(int64_t count, int64_t bound) {
    std::vector<int32_t> values(count);
    for (int32_t& value : values) value = static_cast<int32_t>(random_bits(key, draws_++).first % bound);
    return values;
  }

  std::vector<std::byte> download(const Tensor& tensor) {
    std::vector<std::byte> bytes(tensor.bytes());
    stream_->download(tensor, bytes);
    return bytes;
  }

  Matrix read(const Tensor& tensor) {
    std::vector<float> values(tensor.elements());
    decode_floats(tensor.type, download(tensor), values);
    Matrix matrix(tensor.rows, tensor.columns);
    std::ranges::copy(values, matrix.values.begin());
    return matrix;
  }

 private:
  static constexpr uint64_t key = mix64(1);

  std::unique_ptr<Device> owned_device_;
  Device* device_;
  std::vector<DeviceMemory> memory_;
  std::unique_ptr<Stream> stream_;
  uint32_t draws_ = 0;
};

}  // namespace zrun::check
