#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <functional>
#include <vector>

#include "test/gpu_doubles/rounding.h"
#include "test/support/last_words.h"

// What the tests of the doubles of cuBLASLt and NCCL share.
namespace zrun::test::libraries {

using Floats = std::vector<float>;

// In a child process, because a violation aborts.
inline void check_dies(const char* words, const std::function<void()>& body) {
  CHECK_THAT(last_words_of(body), Catch::Matchers::ContainsSubstring(words));
}

inline bool all_nan(const Floats& values) {
  return std::ranges::all_of(values, [](float value) { return std::isnan(value); });
}

// Small whole numbers, whose products and sums are exact.
inline Floats pattern(size_t count, size_t seed) {
  Floats values(count);
  for (size_t i = 0; i < count; ++i) values[i] = static_cast<float>(((i * i) + (i / 3) + seed) % 5) - 2;
  return values;
}

// A stream and memory. Each call makes the GPU current.
class Gpu {
 public:
  explicit Gpu(int index = 0) : index_(index) {
    cudaSetDevice(index_);
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  }
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu() {
    for (void* memory : owned_) cudaFree(memory);
    cudaStreamDestroy(stream);
    cudaSetDevice(0);
  }

  float* put(const Floats& values, bool bf16 = false) {
    cudaSetDevice(index_);
    cudaMalloc(&owned_.emplace_back(), values.size() * (bf16 ? 2 : 4));
    std::vector<uint16_t> narrow(bf16 ? values.size() : 0);
    for (size_t i = 0; i < narrow.size(); ++i) narrow[i] = emulated::to_bf16(values[i]);
    cudaMemcpyAsync(owned_.back(), bf16 ? static_cast<const void*>(narrow.data()) : values.data(),
                    values.size() * (bf16 ? 2 : 4), cudaMemcpyHostToDevice, stream);
    return static_cast<float*>(owned_.back());
  }

  Floats get(const float* source, size_t count, bool bf16 = false) const {
    cudaSetDevice(index_);
    Floats values(count);
    std::vector<uint16_t> narrow(bf16 ? count : 0);
    cudaMemcpyAsync(bf16 ? static_cast<void*>(narrow.data()) : values.data(), source, count * (bf16 ? 2 : 4),
                    cudaMemcpyDeviceToHost, stream);
    for (size_t i = 0; i < narrow.size(); ++i) values[i] = emulated::from_bf16(narrow[i]);
    return values;
  }

  cudaStream_t stream = nullptr;

 private:
  int index_;
  std::vector<void*> owned_;
};

}  // namespace zrun::test::libraries
