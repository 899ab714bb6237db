// Operations in which each element of the result needs only a few of the inputs'.

#include "compute/cuda/packs.cuh"
#include "core/quantized_weights.h"

namespace zrun::cuda {
namespace {

__global__ void zero_kernel(Packs packs, Matrix out) {
  const Place at = packs.own();
  if (at.count > 0) out.store(at, {});
}

// Row r of `out` is row indices[r] of `in`, or without indices row r.
__global__ void copy_rows_kernel(Packs packs, Matrix in, const int32_t* indices, Matrix out) {
  const Place at = packs.own();
  if (at.count > 0) out.store(at, in.load(indices != nullptr ? at.in_row(indices[at.row]) : at));
}

// In global memory, because the threads of a warp look up different entries, which constant memory
// serializes.
__device__ const WeightLevels levels_on_gpu = weight_levels;

template <class Block, int64_t BlockElements>
__global__ void dequantize_kernel(Packs packs, const Block* blocks, Matrix out) {
  const Place at = packs.own();
  if (at.count == 0) return;
  const Block& block = blocks[at.column / BlockElements];
  const auto first = static_cast<int>(at.column % BlockElements / pack_elements * pack_elements);
  const Pack levels = make_pack([&](int i) { return block.level(first + i, levels_on_gpu); });
  out.store(at, levels * block.scale_at(first, levels_on_gpu));
}

__global__ void add_noise_kernel(Packs packs, op::AddNoise noise, Matrix out) {
  const Place at = packs.own();
  if (at.count == 0) return;
  const uint64_t key = noise.key_of(at.row);
  out.store(at, out.load(at) + make_pack([&](int i) { return noise.at(key, at.column + i); }));
}

__global__ void scale_kernel(Packs packs, Matrix in, float factor, DropoutMask mask, Matrix addend,
                             Matrix out) {
  const Place at = packs.own();
  if (at.count == 0) return;
  const Pack scaled = in.load(at) * factor;
  const uint64_t key = mask.key_of(at.row);
  const Pack kept = make_pack([&](int i) { return mask.keeps(key, at.column + i) ? scaled[i] : 0; });
  out.store(at, kept + addend.load_or_zero(static_cast<bool>(addend), at));
}

__global__ void add_bias_kernel(Packs packs, Matrix bias, Matrix out) {
  const Place at = packs.own();
  if (at.count > 0) out.store(at, out.load(at) + bias.load(at.in_row(0)));
}

// The packs cover the first half of each head's rotated channels.
__global__ void rope_kernel(Packs packs, int64_t heads, int64_t head_size, Matrix x, const int32_t* positions,
                            Matrix table, float direction) {
  const Place own = packs.own();
  if (own.count == 0) return;
  const int64_t half = packs.columns;
  const int64_t token = own.row / heads;
  const Place low = own.in_row(token).shifted((own.row - (token * heads)) * head_size);
  const Place angles = own.in_row(positions[token]);
  const Pack first = x.load(low);
  const Pack second = x.load(low.shifted(half));
  const Pack cosine = table.load(angles);
  const Pack sine = table.load(angles.shifted(half)) * direction;
  x.store(low, make_pack([&](int i) { return std::fma(-second[i], sine[i], first[i] * cosine[i]); }));
  x.store(low.shifted(half),
          make_pack([&](int i) { return std::fma(first[i], sine[i], second[i] * cosine[i]); }));
}

__device__ Pack sigmoid(const Pack& x) {
  return make_pack([&](int i) { return 1 / (1 + std::exp(-x[i])); });
}

__global__ void swiglu_kernel(Packs packs, Matrix gate, Matrix up, Matrix out) {
  const Place at = packs.own();
  if (at.count == 0) return;
  const Pack x = gate.load(at);
  const Pack factor = up.load(at);
  out.store(at, x * sigmoid(x) * factor);
}

__global__ void swiglu_backward_kernel(Packs packs, Matrix gate, Matrix up, Matrix d_out) {
  const Place at = packs.own();
  if (at.count == 0) return;
  const Pack x = gate.load(at);
  const Pack factor = up.load(at);
  const Pack gradient = d_out.load(at);
  const Pack share = sigmoid(x);
  const Pack silu = x * share;
  const Pack slope = make_pack([&](int i) { return std::fma(silu[i], 1 - share[i], share[i]); });
  gate.store(at, gradient * factor * slope);
  up.store(at, gradient * silu);
  d_out.store(at, silu * factor);
}

}  // namespace

void execute(const Queue& queue, const op::Zero& op) {
  launch_on_packs(zero_kernel, queue, packs_of(op.out), op.out);
}

void execute(const Queue& queue, const op::Convert& op) {
  expect(op.in.rows == op.out.rows && op.in.columns == op.out.columns, "a conversion between equal shapes");
  if (op.in.data == op.out.data) return;
  launch_on_packs(copy_rows_kernel, queue, packs_of(op.out), op.in, nullptr, op.out);
}

void execute(const Queue& queue, const op::Dequantize& op) {
  const Tensor out = op.out.shaped(1, op.out.elements());
  visit_weight_blocks(op.in.type, op.in.data, [&]<class Block>(const Block* blocks) {
    launch_on_packs(dequantize_kernel<Block, traits_of(Block::type).block_elements>, queue, packs_of(out),
                    blocks, out);
  });
}

void execute(const Queue& queue, const op::AddNoise& op) {
  launch_on_packs(add_noise_kernel, queue, packs_of(op.out), op, op.out);
}

void execute(const Queue& queue, const op::GatherRows& op) {
  launch_on_packs(copy_rows_kernel, queue, packs_of(op.out), op.table, op.indices.row<int32_t>(), op.out);
}

void execute(const Queue& queue, const op::Scale& op) {
  launch_on_packs(scale_kernel, queue, packs_of(op.out), op.in, op.factor, op.mask, op.addend, op.out);
}

void execute(const Queue& queue, const op::AddBias& op) {
  launch_on_packs(add_bias_kernel, queue, packs_of(op.out), op.bias, op.out);
}

void execute(const Queue& queue, const op::Rope& op) {
  const int64_t heads = op.x.columns / op.head_size;
  launch_on_packs(rope_kernel, queue, {op.x.rows * heads, op.table.columns / 2}, heads, op.head_size, op.x,
                  op.positions.row<int32_t>(), op.table, op.inverse ? -1.0F : 1.0F);
}

void execute(const Queue& queue, const op::SwiGlu& op) {
  launch_on_packs(swiglu_kernel, queue, packs_of(op.out), op.gate, op.up, op.out);
}

void execute(const Queue& queue, const op::SwiGluBackward& op) {
  launch_on_packs(swiglu_backward_kernel, queue, packs_of(op.d_out), op.gate, op.up, op.d_out);
}

}  // namespace zrun::cuda
