#pragma once

#include "compute/cuda/packs.cuh"

// Matrix branches on the type and the alignment at each access, and a GPU issues no load past such a branch.
// So a kernel that is bound by memory is a template of its views: the host checks the tensors once, and then
// picks Aligned views, or else Matrix.
namespace zrun::cuda {

// A pack as it was loaded. It takes half the registers, and nothing waits for the load until it is widened.
struct Bf16Pack {
  uint4 pairs;

  __device__ operator Pack() const { return widen_pairs(pairs); }
};

// A matrix of `Element` whose rows are whole packs on 16-byte boundaries.
template <class Element>
class Aligned {
 public:
  using Loaded = std::conditional_t<std::is_same_v<Element, Bf16>, Bf16Pack, Pack>;

  // An absent tensor fits.
  template <class... Tensors>
  static bool fits(const Tensors&... tensors) {
    return (fits_one(tensors) && ...);
  }

  Aligned(const Tensor& tensor) : data_(reinterpret_cast<Element*>(tensor.data)), stride_(tensor.stride) {}

  __device__ explicit operator bool() const { return data_ != nullptr; }
  __host__ __device__ static constexpr bool is_bf16() { return std::is_same_v<Element, Bf16>; }
  __device__ Element* address(Place at) const { return data_ + (at.row * stride_) + at.column; }

  __device__ Loaded load(Place at) const {
    if constexpr (is_bf16()) {
      return {*reinterpret_cast<const uint4*>(address(at))};
    } else {
      return load_floats(address(at));
    }
  }

  __device__ Loaded load_or_zero(bool wanted, Place at) const { return wanted ? load(at) : Loaded{}; }

  __device__ void store(Place at, const Pack& pack) const {
    if constexpr (is_bf16()) {
      *reinterpret_cast<uint4*>(address(at)) = round_to_pairs(pack);
    } else {
      store_floats(address(at), pack);
    }
  }

 private:
  static bool fits_one(const Tensor& tensor) {
    return !tensor ||
           (tensor.type == (is_bf16() ? DType::bf16 : DType::f32) && tensor.columns % pack_elements == 0 &&
            reinterpret_cast<uintptr_t>(tensor.data) % sizeof(uint4) == 0 &&
            (tensor.rows == 1 || tensor.stride * sizeof(Element) % sizeof(uint4) == 0));
  }

  Element* data_;
  int64_t stride_;
};

using Bf16s = Aligned<Bf16>;
using Floats = Aligned<float>;

// How many packs a thread loads at once through `View`. With Matrix, more than one would only cost registers.
template <class View>
constexpr int batch_of(int packs) {
  return std::is_same_v<View, Matrix> ? 1 : packs;
}

// Calls use(i, load(i)) for i = first, first + step and so on below `end`, with `Batch` loads in flight. A
// load past the end repeats the batch's first, because a branch around it would hold up the others.
template <int Batch, class Index, class Load, class Use>
__device__ void for_each_loaded(Index first, Index end, Index step, const Load& load, const Use& use) {
#pragma unroll 1
  for (; first < end; first += Batch * step) {
    std::array<decltype(load(first)), Batch> loaded;
#pragma unroll
    for (int i = 0; i < Batch; ++i) loaded[i] = load(first + (i * step) < end ? first + (i * step) : first);
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      if (first + (i * step) < end) use(first + (i * step), loaded[i]);
    }
  }
}

}  // namespace zrun::cuda
