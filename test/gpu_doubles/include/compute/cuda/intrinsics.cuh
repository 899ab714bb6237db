#pragma once

// The twin of compute/cuda/intrinsics.cuh in plain C++, with what nvcc declares by itself. It has no atomics,
// because their order would make results vary from run to run.

#include <cuda_runtime.h>

#include <bit>
#include <cmath>
#include <limits>
#include <type_traits>

#include "compute/cuda/launch_shape.h"
#include "compute/cuda/native.h"
#include "test/gpu_doubles/threads.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)

// CUDA's headers give a host compiler the vector types, __forceinline__, and an empty __global__, __device__
// and __host__.
#undef __shared__
#define __shared__ static
#define __launch_bounds__(...)

// The C library declares this name, but does not export it.
#define __expf(x) ::zrun::cuda::fast_exp2((x) * 1.44269504F)

static constexpr const uint3& threadIdx = zrun::emulated::position.thread;
static constexpr const uint3& blockIdx = zrun::emulated::position.block;
static constexpr const uint3& blockDim = zrun::emulated::position.threads;
static constexpr const uint3& gridDim = zrun::emulated::position.blocks;

inline void __syncthreads(int line = __builtin_LINE()) { zrun::emulated::sync_block(line); }
inline void __syncwarp(unsigned mask = zrun::cuda::all_lanes) { zrun::emulated::sync_warp(mask); }

template <class Value>
  requires(std::is_arithmetic_v<Value> && sizeof(Value) >= 4)
Value __shfl_sync(unsigned mask, Value value, int source, int width = zrun::cuda::warp_lanes,
                  int line = __builtin_LINE()) {
  using Bits = std::conditional_t<sizeof(Value) == 4, uint32_t, uint64_t>;
  const unsigned within = width - 1;
  const unsigned lane = ((threadIdx.x % zrun::cuda::warp_lanes) & ~within) | (source & within);
  return std::bit_cast<Value>(
      static_cast<Bits>(zrun::emulated::shuffle(mask, std::bit_cast<Bits>(value), lane, line)));
}

// A lane may read from an earlier group of `width` lanes, but keeps its own value in place of a later one's.
template <class Value>
Value __shfl_xor_sync(unsigned mask, Value value, int flipped, int width = zrun::cuda::warp_lanes,
                      int line = __builtin_LINE()) {
  const int lane = static_cast<int>(threadIdx.x % zrun::cuda::warp_lanes);
  const int source = lane ^ (flipped & (zrun::cuda::warp_lanes - 1));
  return __shfl_sync(mask, value, source > (lane | (width - 1)) ? lane : source, zrun::cuda::warp_lanes,
                     line);
}

inline unsigned __ballot_sync(unsigned mask, int vote, int line = __builtin_LINE()) {
  return zrun::emulated::ballot(mask, vote != 0, line);
}

inline int __ffs(int bits) { return __builtin_ffs(bits); }

// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace zrun::emulated {

// The bytes of an argument that may hold pointers. Padding is cleared, as it may keep a stale one.
template <class Argument>
std::span<const std::byte> searchable_bytes([[maybe_unused]] Argument& argument) {
#if __has_builtin(__builtin_clear_padding)
  if constexpr (std::is_trivially_copyable_v<Argument> && !std::is_arithmetic_v<Argument> &&
                alignof(Argument) >= alignof(void*)) {
    __builtin_clear_padding(&argument);
    return {reinterpret_cast<const std::byte*>(&argument), sizeof(Argument)};
  }
#endif
  return {};
}

template <class... Parameters>
constexpr size_t parameter_bytes() {
  size_t bytes = 0;
  ((bytes =
        ((bytes + alignof(Parameters) - 1) / alignof(Parameters) * alignof(Parameters)) + sizeof(Parameters)),
   ...);
  return bytes;
}

template <class... Parameters>
void launch_with(void (*kernel)(Parameters...), const cuda::LaunchShape& shape, cudaStream_t stream,
                 std::type_identity_t<Parameters>... values) {
  static_assert(parameter_bytes<Parameters...>() <= 4096, "a kernel's parameters must fit 4 KB");
  static_assert(!(std::is_reference_v<Parameters> || ...), "a kernel cannot take a reference to host memory");
  Kernel bound{shape, [=] { kernel(values...); }, reinterpret_cast<const void*>(kernel)};
  const std::array<std::span<const std::byte>, sizeof...(Parameters)> arguments{searchable_bytes(values)...};
  launch(std::move(bound), stream, arguments);
}

constexpr uint32_t round_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return 0x7fff;  // Every NaN becomes this one.
  return (bits + 0x7fffU + (bits >> 16 & 1)) >> 16;
}

}  // namespace zrun::emulated

namespace zrun::cuda {

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const LaunchShape& shape, cudaStream_t stream,
            const Arguments&... arguments) {
  emulated::launch_with(kernel, shape, stream, arguments...);
  check(cudaGetLastError(), "launch a kernel");
}

template <class Element>
Element* dynamic_shared() {
  return static_cast<Element*>(emulated::dynamic_shared_memory());
}

inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(reinterpret_cast<uintptr_t>(pointer) -
                               reinterpret_cast<uintptr_t>(dynamic_shared<void>()));
}

inline void multiply_fragments(std::array<float, 4>& sums, const std::array<uint32_t, 4>& a, uint32_t b0,
                               uint32_t b1, int line = __builtin_LINE()) {
  emulated::multiply(sums, a, b0, b1, line);
}

inline std::array<uint32_t, 4> load_fragments(const void* row, int line = __builtin_LINE()) {
  return emulated::load_matrices(row, false, line);
}

inline std::array<uint32_t, 4> load_fragments_transposed(const void* row, int line = __builtin_LINE()) {
  return emulated::load_matrices(row, true, line);
}

using emulated::commit_copies;
using emulated::start_copy;

template <int Pending>
void await_copies() {
  emulated::await_copies(Pending);
}

// cvt.rn.bf16x2.f32 d, a, b puts a in the upper half of d.
inline uint32_t pack_bf16(float low, float high) {
  return emulated::round_to_bf16(low) | (emulated::round_to_bf16(high) << 16);
}

inline float fast_exp2(float x) {
  const float power = std::exp2(x);
  return power < std::numeric_limits<float>::min() ? 0.0F : power;
}

}  // namespace zrun::cuda
