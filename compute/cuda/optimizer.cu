// Operations that write weights: the fused AdamW update and random initial values.

#include <numbers>

#include "compute/cuda/aligned.cuh"
#include "compute/element_math.h"
#include "core/int8_blocks.h"

namespace zrun::cuda {
namespace {

using Noise = std::array<uint32_t, pack_elements>;

// An int8 moment. A warp's packs make one block, so all of its lanes must store, even those past the end.
template <bool IsSigned>
class Int8Moment {
 public:
  static constexpr int64_t block_elements = int8_block_elements;

  Int8Moment(const Tensor& tensor) : blocks_(tensor.row<Int8Block>()) {}

  __device__ Pack load(Place at) const {
    const uint32_t scale = block(at).scale;
    const std::array<uint32_t, 2> words = codes(at);
    return make_pack([&](int i) { return int8::decode((words[i / 4] >> (8 * (i % 4))) & 0xffU, scale); });
  }

  __device__ void store(Place at, const Pack& values, const Noise& noise) const {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < pack_elements; ++i) largest = std::max(largest, int8::magnitude(values[i]));
    for (int distance = warp_lanes / 2; distance > 0; distance /= 2) {
      largest = std::max(largest, __shfl_xor_sync(all_lanes, largest, distance));
    }
    const uint32_t scale = int8::scale_for(largest, IsSigned);
    std::array<uint32_t, 2> words{};
#pragma unroll
    for (int i = 0; i < pack_elements; ++i) {
      words[i / 4] |= int8::encode(values[i], scale, noise[i]) << (8 * (i % 4));
    }
    codes(at) = words;
    if (at.column % int8_block_elements == 0) block(at).scale = scale;
  }

 private:
  static_assert(int64_t{warp_lanes} * pack_elements == int8_block_elements);

  __device__ Int8Block& block(Place at) const { return blocks_[at.column / int8_block_elements]; }
  __device__ std::array<uint32_t, 2>& codes(Place at) const {
    return *reinterpret_cast<std::array<uint32_t, 2>*>(&block(at).codes[at.column % int8_block_elements]);
  }

  Int8Block* blocks_;
};

template <class View>
class FloatMoment {
 public:
  static constexpr int64_t block_elements = 1;

  FloatMoment(const Tensor& tensor) : matrix_(tensor) {}

  __device__ Pack load(Place at) const { return matrix_.load(at); }
  __device__ void store(Place at, const Pack& values, const Noise& noise) const {
    matrix_.store(at, make_pack([&](int i) { return round_for(matrix_, values[i], noise[i]); }));
  }

 private:
  View matrix_;
};

// `rounded` is optional, and gets the nearest value to each weight.
template <class Gradient, class Weights, class Rounded, class Mean, class Square>
__global__ void adamw_kernel(Packs packs, Gradient gradient, Weights weights, Rounded rounded, Mean exp_avg,
                             Square exp_avg_sq, AdamWCoefficients coefficients, uint64_t random_key,
                             int64_t first_element) {
  static_assert(Mean::block_elements == Square::block_elements);
  const int64_t column = ((int64_t{blockIdx.x} * blockDim.x) + threadIdx.x) * pack_elements;
  if (column >= round_up(packs.columns, Mean::block_elements)) return;
  const Place at = place_at(0, column, std::max(packs.columns, column));
  const Pack slope = gradient.load(at);
  Pack weight = weights.load(at);
  Pack mean = exp_avg.load(at);
  Pack square = exp_avg_sq.load(at);
  const Pack seen = rounded.load_or_zero(static_cast<bool>(rounded), at);
  if (rounded) weight = make_pack([&](int i) { return master_unless_edited(weight[i], seen[i]); });
  Noise mean_noise;
  Noise square_noise;
#pragma unroll
  for (int i = 0; i < pack_elements; ++i) {
    const AdamWElement next = adamw_update({weight[i], mean[i], square[i]}, slope[i], coefficients);
    const RandomBits noise = random_bits(random_key, static_cast<uint32_t>(first_element + column + i));
    weight[i] = round_for(weights, next.weight, noise.first >> 16);
    mean[i] = next.exp_avg;
    square[i] = next.exp_avg_sq;
    mean_noise[i] = noise.second >> 16;
    square_noise[i] = noise.second & 0xffffU;
  }
  weights.store(at, weight);
  if (rounded) rounded.store(at, weight);
  exp_avg.store(at, mean, mean_noise);
  exp_avg_sq.store(at, square, square_noise);
}

template <class Gradient, class Weights, class Rounded, class Mean, class Square = Mean>
void launch_adamw(const Queue& queue, const op::AdamW& op) {
  launch_on_packs(adamw_kernel<Gradient, Weights, Rounded, Mean, Square>, queue, packs_of(op.gradient),
                  op.gradient, op.master ? op.master : op.weights, op.master ? op.weights : Tensor{},
                  op.exp_avg, op.exp_avg_sq, op.coefficients, op.random_key, op.first_element);
}

// Returns false, and does nothing, unless the gradient and the state have these types and all is aligned.
template <class Gradient, class State>
bool try_aligned_adamw(const Queue& queue, const op::AdamW& op) {
  const bool fits = Gradient::fits(op.gradient) && State::fits(op.exp_avg, op.exp_avg_sq, op.master) &&
                    (op.master ? Bf16s::fits(op.weights) : State::fits(op.weights));
  if (fits) launch_adamw<Gradient, State, Bf16s, FloatMoment<State>>(queue, op);
  return fits;
}

// The Box-Muller transform.
__global__ void random_normal_kernel(Packs packs, Matrix out, float deviation, uint64_t random_key,
                                     int64_t first_element) {
  const Place at = packs.own();
  for (int64_t column = at.column; column < at.column + at.count; ++column) {
    const RandomBits bits = random_bits(random_key, static_cast<uint32_t>(first_element + column));
    const float radius = std::sqrt(std::abs(2 * std::log(to_unit_interval(bits.first))));
    const float angle = 2 * std::numbers::pi_v<float> * to_unit_interval(bits.second);
    out.set(0, column, deviation * radius * std::cos(angle));
  }
}

}  // namespace

void execute(const Queue& queue, const op::AdamW& op) {
  if (op.exp_avg.type == DType::int8) {
    launch_adamw<Matrix, Matrix, Matrix, Int8Moment<true>, Int8Moment<false>>(queue, op);
  } else if (!try_aligned_adamw<Floats, Bf16s>(queue, op) && !try_aligned_adamw<Floats, Floats>(queue, op) &&
             !try_aligned_adamw<Bf16s, Bf16s>(queue, op)) {
    launch_adamw<Matrix, Matrix, Matrix, FloatMoment<Matrix>>(queue, op);
  }
}

void execute(const Queue& queue, const op::RandomNormal& op) {
  launch_on_packs(random_normal_kernel, queue, packs_of(op.out), op.out, op.deviation, op.random_key,
                  op.first_element);
}

}  // namespace zrun::cuda
