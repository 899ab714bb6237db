// RMSNorm and its backward pass.

#include "compute/cuda/kernels.h"
#include "compute/cuda/rows.cuh"

namespace zrun::cuda {
namespace {

// The second read of the row comes from the L1 cache.
template <class View>
__global__ void rms_norm_kernel(int64_t width, View x, View weight, View addend, float epsilon, View out,
                                float* inverse_rms) {
  const int64_t row = blockIdx.x;
  const float scale = 1 / std::sqrt((sum_of_squares(x, row, width) / static_cast<float>(width)) + epsilon);
  if (threadIdx.x == 0) inverse_rms[row] = scale;
  load_own_packs<batch_of<View>(2)>(
      row, width,
      [&](Place at) {
        return std::array{x.load(at), weight.load(at.in_row(0)),
                          addend.load_or_zero(static_cast<bool>(addend), at)};
      },
      [&](Place at, const auto& loaded) { out.store(at, (loaded[0] * scale * loaded[1]) + loaded[2]); });
}

template <class View>
struct NormGradient {
  explicit NormGradient(const op::RmsNormBackward& op)
      : x(op.x),
        weight(op.weight),
        d_out(op.d_out),
        d_x(op.d_x),
        inverse_rms(op.inverse_rms.row<float>()),
        accumulate(op.accumulate_d_x) {}

  View x, weight, d_out, d_x;
  const float* inverse_rms;
  bool accumulate;
};

// With g = d_out * weight and r = 1 / rms: d_x = r g - r^3 x mean(g x).
__device__ Pack norm_input_gradient(const Pack& g, const Pack& x, float r, float mean) {
  return (g + (x * -(mean * r * r))) * r;
}

__global__ void norm_input_gradient_kernel(int64_t width, NormGradient<Matrix> op) {
  const int64_t row = blockIdx.x;
  const auto weighted = [&](Place at) { return op.d_out.load(at) * op.weight.load(at.in_row(0)); };
  float sum = 0;
  for_own_packs(row, width, [&](Place at) { sum = add_products(weighted(at), op.x.load(at), sum); });
  const float r = op.inverse_rms[row];
  const float mean = sum_over_block(sum) / static_cast<float>(width);
  for_own_packs(row, width, [&](Place at) {
    op.d_x.store(at, norm_input_gradient(weighted(at), op.x.load(at), r, mean) +
                         op.d_x.load_or_zero(op.accumulate, at));
  });
}

constexpr int most_fused_threads = 1024;
constexpr int fused_batch_rows = 2;

// Both gradients from one read. A thread keeps one pack of columns while its block walks over every
// gridDim.x-th row. The block's share of d_weight goes to its row of `partial_sums`, which is optional.
__global__ void __launch_bounds__(most_fused_threads)
    fused_norm_backward_kernel(int rows, int width, NormGradient<Bf16s> op, Floats partial_sums) {
  struct Loaded {
    Bf16Pack x, d_out, d_x;
    float r;
  };
  // The spare threads of the last warp read the first pack, and contribute nothing.
  const bool is_spare = static_cast<int>(threadIdx.x) * pack_elements >= width;
  const Place own{0, is_spare ? 0 : int64_t{threadIdx.x} * pack_elements};
  const Bf16Pack weight = op.weight.load(own);
  Pack d_weight{};
  const auto load = [&](int row) {
    const Place at = own.in_row(row);
    return Loaded{op.x.load(at), op.d_out.load(at), op.d_x.load_or_zero(op.accumulate, at),
                  op.inverse_rms[row]};
  };
  const auto use = [&](int row, const Loaded& loaded) {
    const Pack g = loaded.d_out * weight;
    d_weight = d_weight + (loaded.x * loaded.r * loaded.d_out);
    const float mean =
        sum_over_block(is_spare ? 0 : add_products(g, loaded.x, 0)) / static_cast<float>(width);
    __syncthreads();
    if (is_spare) return;
    op.d_x.store(own.in_row(row), norm_input_gradient(g, loaded.x, loaded.r, mean) + loaded.d_x);
  };
  for_each_loaded<fused_batch_rows>(static_cast<int>(blockIdx.x), rows, static_cast<int>(gridDim.x), load,
                                    use);
  if (partial_sums && !is_spare) partial_sums.store(own.in_row(blockIdx.x), d_weight);
}

void launch_fused_backward(const Queue& queue, const op::RmsNormBackward& op) {
  // Enough to keep an H100's memory busy. More would only add partial sums, and the number must not depend on
  // the GPU, because it decides the order of the sum.
  constexpr int64_t grid_threads = 96 * kibi;
  const int64_t width = op.x.columns;
  const int threads = threads_for(width / pack_elements, most_fused_threads);
  int64_t blocks = ceil_div(op.x.rows, fused_batch_rows);
  if (op.d_weight) blocks = std::min({blocks, grid_threads / threads, queue.workspace.columns / 2 / width});
  const Tensor partial_sums = op.d_weight ? queue.workspace.shaped(blocks, width) : Tensor{};
  launch(fused_norm_backward_kernel, {static_cast<unsigned>(blocks), threads}, queue.stream,
         static_cast<int>(op.x.rows), static_cast<int>(width), NormGradient<Bf16s>(op), partial_sums);
  if (!op.d_weight) return;
  sum_columns(queue.after(partial_sums), {partial_sums}, op.d_weight, op.accumulate_d_weight);
}

}  // namespace

void execute(const Queue& queue, const op::RmsNorm& op) {
  const auto launch_with = [&](auto kernel) {
    launch_on_rows<row_batch>(kernel, queue, op.x, op.x, op.weight, op.addend, op.epsilon, op.out,
                              op.inverse_rms.row<float>());
  };
  if (Bf16s::fits(op.x, op.weight, op.addend, op.out)) return launch_with(rms_norm_kernel<Bf16s>);
  launch_with(rms_norm_kernel<Matrix>);
}

void execute(const Queue& queue, const op::RmsNormBackward& op) {
  constexpr int64_t most_fused_rows = int64_t{1}
                                      << 29;  // So that a row's index, plus two strides, fits an int.
  if (Bf16s::fits(op.x, op.weight, op.d_out, op.d_x) && op.x.elements() > 0 && op.x.rows <= most_fused_rows &&
      op.x.columns <= int64_t{most_fused_threads} * pack_elements) {
    return launch_fused_backward(queue, op);
  }
  // d_weight comes first, because d_x may overwrite d_out.
  if (op.d_weight) sum_columns(queue, {op.d_out, op.x, op.inverse_rms}, op.d_weight, op.accumulate_d_weight);
  launch_on_rows(norm_input_gradient_kernel, queue, op.x, NormGradient<Matrix>(op));
}

}  // namespace zrun::cuda
