#pragma once

#include <cstdint>
#include <vector>

#include "test/gpu_doubles/rounding.h"

// The arithmetic of the double of cuBLASLt.
namespace zrun::emulated {

// op(X) of a matrix in device memory. Steps count elements.
struct Operand {
  void* data = nullptr;
  bool bf16 = false;
  int64_t row_step = 1;
  int64_t column_step = 1;

  ZRUN_UNSANITIZED float load(int64_t row, int64_t column) const {
    const int64_t index = (row * row_step) + (column * column_step);
    return bf16 ? from_bf16(static_cast<const uint16_t*>(data)[index])
                : static_cast<const float*>(data)[index];
  }

  ZRUN_UNSANITIZED void store(int64_t row, int64_t column, float value) const {
    const int64_t index = (row * row_step) + (column * column_step);
    if (bf16) {
      static_cast<uint16_t*>(data)[index] = to_bf16(value);
    } else {
      static_cast<float*>(data)[index] = value;
    }
  }
};

// d = alpha a b + beta c + bias
struct HostMatmul {
  Operand a, b, c, d;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  float alpha = 1;
  float beta = 0;
  Operand bias;                // Optional: one column.
  bool adds_c_midway = false;  // As a kernel may that splits its sums, and adds c to the first part.
  bool tf32 = false;
  int64_t parts = 1;  // If there are several, each part of a sum is rounded to bf16.

  void run() const {
    std::vector<float> wide_b(depth * columns);
    std::vector<Lanes> strip(depth * strip_vectors);
    compute(wide_b.data(), strip.data());
  }

 private:
  using Lanes = float __attribute__((vector_size(16)));
  static constexpr int64_t lanes = 4;
  static constexpr int64_t strip_vectors = 4;
  static constexpr int64_t strip_rows = lanes * strip_vectors;

  struct Sums {
    Lanes first, second, third, fourth;
  };

  ZRUN_UNSANITIZED float input(const Operand& operand, int64_t row, int64_t column) const {
    const float value = operand.load(row, column);
    return tf32 ? rounded_to_tf32(value) : value;
  }

  ZRUN_UNSANITIZED static Sums dot(const Lanes* strip, const float* column, int64_t begin, int64_t end) {
    Lanes first{};
    Lanes second{};
    Lanes third{};
    Lanes fourth{};
    for (int64_t k = begin; k < end; ++k) {
      const Lanes* values = strip + (k * strip_vectors);
      first += values[0] * column[k];
      second += values[1] * column[k];
      third += values[2] * column[k];
      fourth += values[3] * column[k];
    }
    return {first, second, third, fourth};
  }

  ZRUN_UNSANITIZED Sums split_dot(const Lanes* strip, const float* column) const {
    Sums total{};
    for (int64_t part = 0; part < parts; ++part) {
      const Sums sums = dot(strip, column, depth * part / parts, depth * (part + 1) / parts);
      for (int64_t i = 0; i < strip_rows; ++i) {
        reinterpret_cast<float*>(&total)[i] += rounded_to_bf16(reinterpret_cast<const float*>(&sums)[i]);
      }
    }
    return total;
  }

  // The real epilogue fuses alpha's product with the addition, and adds the bias last.
  ZRUN_UNSANITIZED void finish(int64_t row, int64_t column, float early, float late) const {
    const float addend = beta == 0 ? 0 : beta * c.load(row, column);
    const float value = __builtin_fmaf(alpha, early, addend) + (alpha * late);
    d.store(row, column, bias.data != nullptr ? value + bias.load(row, 0) : value);
  }

  ZRUN_UNSANITIZED void compute(float* wide_b, Lanes* strip) const {
    for (int64_t j = 0; j < columns; ++j) {
      for (int64_t k = 0; k < depth; ++k) wide_b[(j * depth) + k] = input(b, k, j);
    }
    for (int64_t top = 0; top < rows; top += strip_rows) {
      const int64_t height = rows - top < strip_rows ? rows - top : strip_rows;
      for (int64_t k = 0; k < depth; ++k) {
        auto* values = reinterpret_cast<float*>(strip + (k * strip_vectors));
        for (int64_t i = 0; i < height; ++i) values[i] = input(a, top + i, k);
      }
      for (int64_t j = 0; j < columns; ++j) {
        const float* column = wide_b + (j * depth);
        const int64_t split = adds_c_midway && parts == 1 ? depth / 2 : depth;
        const Sums early = parts == 1 ? dot(strip, column, 0, split) : split_dot(strip, column);
        const Sums late = dot(strip, column, split, depth);
        for (int64_t i = 0; i < height; ++i) {
          finish(top + i, j, reinterpret_cast<const float*>(&early)[i],
                 reinterpret_cast<const float*>(&late)[i]);
        }
      }
    }
  }
};

}  // namespace zrun::emulated
