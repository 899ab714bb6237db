#pragma once

#include "compute/cuda/aligned.cuh"

// For kernels with a block for each row.
namespace zrun::cuda {

constexpr int most_row_threads = 512;

// The kernel's first parameter is the number of columns. A thread gets at least about `ThreadPacks` packs.
template <int ThreadPacks = 1, class... Parameters, class... Arguments>
void launch_on_rows(void (*kernel)(int64_t, Parameters...), const Queue& queue, const Tensor& matrix,
                    const Arguments&... arguments) {
  if (matrix.rows == 0) return;
  const int threads =
      threads_for(ceil_div(matrix.columns, int64_t{ThreadPacks} * pack_elements), most_row_threads);
  launch(kernel, {static_cast<unsigned>(matrix.rows), threads}, queue.stream, matrix.columns, arguments...);
}

// Calls visit(Place) on this thread's share of a row. It is the same share each time, so a thread may
// overwrite what it has read.
template <class Visit>
__device__ void for_own_packs(int64_t row, int64_t width, const Visit& visit) {
  const int64_t step = int64_t{blockDim.x} * pack_elements;
  for (int64_t column = int64_t{threadIdx.x} * pack_elements; column < width; column += step) {
    visit(place_at(row, column, width));
  }
}

// Calls use(Place, load(Place)) on the same share, from `first_column` on, with `Batch` loads in flight.
template <int Batch, class Load, class Use>
__device__ void load_own_packs(int64_t row, int64_t width, const Load& load, const Use& use,
                               int64_t first_column = 0) {
  for_each_loaded<Batch>(
      first_column + (int64_t{threadIdx.x} * pack_elements), width, int64_t{blockDim.x} * pack_elements,
      [&](int64_t column) { return load(place_at(row, column, width)); },
      [&](int64_t column, const auto& loaded) { use(place_at(row, column, width), loaded); });
}

// Gives every thread the same bits. Between two calls with one type of `combine` a kernel needs a barrier,
// because nothing here guards the partial results against a second use.
template <class Value, class Combine>
__device__ Value reduce_block(Value value, const Combine& combine) {
  __shared__ std::array<Value, warp_lanes> partials;
  for (int distance = warp_lanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(all_lanes, value, distance));
  }
  const unsigned warps = blockDim.x / warp_lanes;
  if (warps == 1) return value;
  if (threadIdx.x % warp_lanes == 0) partials[threadIdx.x / warp_lanes] = value;
  __syncthreads();
  value = partials[0];
  for (unsigned warp = 1; warp < warps; ++warp) value = combine(value, partials[warp]);
  return value;
}

template <class Value>
__device__ Value sum_over_block(Value value) {
  return reduce_block(value, [](Value left, Value right) { return left + right; });
}

__device__ inline float largest_in_block(float value) {
  return reduce_block(value, [](float left, float right) { return std::fmax(left, right); });
}

constexpr int row_batch = 4;

template <class View>
__device__ float sum_of_squares(const View& x, int64_t row, int64_t width) {
  float sum = 0;
  load_own_packs<batch_of<View>(row_batch)>(
      row, width, [&](Place at) { return x.load(at); },
      [&](Place /*at*/, const Pack& values) { sum = add_products(values, values, sum); });
  return sum_over_block(sum);
}

}  // namespace zrun::cuda
