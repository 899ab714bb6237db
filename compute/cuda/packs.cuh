#pragma once

#include "compute/cuda/intrinsics.cuh"
#include "compute/cuda/kernels.h"

// A thread works on packs of eight elements, as floats. A whole, aligned pack moves in 16-byte accesses and
// any other element by element, so one kernel serves all types and shapes.
namespace zrun::cuda {

constexpr int pack_elements = 8;
using Pack = std::array<float, pack_elements>;

// Where a pack lies in a matrix.
struct Place {
  int64_t row = 0;
  int64_t column = 0;
  int count = 0;  // Fewer than pack_elements at the end of a row.

  __device__ Place in_row(int64_t other) const { return {other, column, count}; }
  __device__ Place shifted(int64_t columns) const { return {row, column + columns, count}; }
};

__device__ inline Place place_at(int64_t row, int64_t column, int64_t width) {
  return {row, column, width - column < pack_elements ? static_cast<int>(width - column) : pack_elements};
}

__device__ inline Pack widen_pairs(uint4 pairs) {
  const auto low = [](uint32_t pair) { return std::bit_cast<float>(pair << 16); };
  const auto high = [](uint32_t pair) { return std::bit_cast<float>(pair & 0xffff0000U); };
  return {low(pairs.x), high(pairs.x), low(pairs.y), high(pairs.y),
          low(pairs.z), high(pairs.z), low(pairs.w), high(pairs.w)};
}

__device__ inline uint4 round_to_pairs(const Pack& pack) {
  return {pack_bf16(pack[0], pack[1]), pack_bf16(pack[2], pack[3]), pack_bf16(pack[4], pack[5]),
          pack_bf16(pack[6], pack[7])};
}

// Both need an address that is aligned to 16 bytes.
__device__ inline Pack load_floats(const float* address) {
  const float4 first = reinterpret_cast<const float4*>(address)[0];
  const float4 second = reinterpret_cast<const float4*>(address)[1];
  return {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
}

__device__ inline void store_floats(float* address, const Pack& pack) {
  reinterpret_cast<float4*>(address)[0] = float4{pack[0], pack[1], pack[2], pack[3]};
  reinterpret_cast<float4*>(address)[1] = float4{pack[4], pack[5], pack[6], pack[7]};
}

// A Tensor of fp32 or bf16 as kernels see it.
class Matrix {
 public:
  Matrix(const Tensor& tensor)
      : data_(tensor.data), stride_(tensor.stride), bf16_(tensor.type == DType::bf16) {}

  __device__ explicit operator bool() const { return data_ != nullptr; }
  __device__ bool is_bf16() const { return bf16_; }

  __device__ float get(int64_t row, int64_t column) const {
    return bf16_ ? widen(*address<Bf16>(row, column)) : *address<float>(row, column);
  }

  __device__ void set(int64_t row, int64_t column, float value) const {
    if (bf16_) {
      *address<Bf16>(row, column) = round_to_bf16(value);
    } else {
      *address<float>(row, column) = value;
    }
  }

  // Zero past at.count.
  __device__ Pack load(Place at) const {
    if (!moves_whole(at)) {
      Pack pack;
#pragma unroll
      for (int i = 0; i < pack_elements; ++i) pack[i] = i < at.count ? get(at.row, at.column + i) : 0;
      return pack;
    }
    if (bf16_) return widen_pairs(*reinterpret_cast<const uint4*>(address<Bf16>(at.row, at.column)));
    return load_floats(address<float>(at.row, at.column));
  }

  __device__ Pack load_or_zero(bool wanted, Place at) const { return wanted ? load(at) : Pack{}; }

  __device__ void store(Place at, const Pack& pack) const {
    if (!moves_whole(at)) {
#pragma unroll
      for (int i = 0; i < pack_elements; ++i) {
        if (i < at.count) set(at.row, at.column + i, pack[i]);
      }
    } else if (bf16_) {
      *reinterpret_cast<uint4*>(address<Bf16>(at.row, at.column)) = round_to_pairs(pack);
    } else {
      store_floats(address<float>(at.row, at.column), pack);
    }
  }

 private:
  template <class Element>
  __device__ Element* address(int64_t row, int64_t column) const {
    return reinterpret_cast<Element*>(data_) + (row * stride_) + column;
  }

  __device__ bool moves_whole(Place at) const {
    const std::byte* first = data_ + (((at.row * stride_) + at.column) << (bf16_ ? 1 : 2));
    return at.count == pack_elements && reinterpret_cast<uintptr_t>(first) % sizeof(uint4) == 0;
  }

  std::byte* data_;
  int64_t stride_;
  bool bf16_;
};

// A GPU's NaN has every bit of its mantissa set, so the noise would carry it over into a zero.
template <class View>
__device__ float round_for(const View& destination, float value, uint32_t noise) {
  return destination.is_bf16() && !std::isnan(value) ? widen(round_stochastically(value, noise)) : value;
}

// The pack of element(0), element(1) and so on.
template <class Element>
__device__ Pack make_pack(const Element& element) {
  Pack pack;
#pragma unroll
  for (int i = 0; i < pack_elements; ++i) pack[i] = element(i);
  return pack;
}

__device__ inline Pack operator+(const Pack& left, const Pack& right) {
  return make_pack([&](int i) { return left[i] + right[i]; });
}

__device__ inline Pack operator*(const Pack& left, const Pack& right) {
  return make_pack([&](int i) { return left[i] * right[i]; });
}

__device__ inline Pack operator*(const Pack& pack, float factor) {
  return make_pack([&](int i) { return pack[i] * factor; });
}

__device__ inline float add_products(const Pack& left, const Pack& right, float sum) {
#pragma unroll
  for (int i = 0; i < pack_elements; ++i) sum = std::fma(left[i], right[i], sum);
  return sum;
}

// The grid of a kernel with a thread for each pack of a matrix.
struct Packs {
  int64_t rows;
  int64_t columns;

  // Past the end it has a count of zero.
  __device__ Place own() const {
    const int64_t index = (int64_t{blockIdx.x} * blockDim.x) + threadIdx.x;
    const int64_t row_packs = ceil_div(columns, pack_elements);
    const int64_t row = index / row_packs;
    return row < rows ? place_at(row, (index - (row * row_packs)) * pack_elements, columns) : Place{};
  }
};

// In whole warps.
inline int threads_for(int64_t tasks, int most) {
  return static_cast<int>(std::clamp<int64_t>(round_up(tasks, warp_lanes), warp_lanes, most));
}

template <class... Parameters, class... Arguments>
void launch_on_packs(void (*kernel)(Packs, Parameters...), const Queue& queue, Packs packs,
                     const Arguments&... arguments) {
  const int64_t count = packs.rows * ceil_div(packs.columns, pack_elements);
  if (count == 0) return;
  const int threads = threads_for(count, 256);
  launch(kernel, {static_cast<unsigned>(ceil_div(count, threads)), threads}, queue.stream, packs,
         arguments...);
}

inline Packs packs_of(const Tensor& tensor) { return {tensor.rows, tensor.columns}; }

}  // namespace zrun::cuda
