// Operations in which each element of the result needs only a few of the inputs'.

#include <numbers>

#include "compute/cuda/map.cuh"
#include "core/quantized_weights.h"

namespace zrun::cuda {
namespace {

__global__ void zero_kernel(Packs packs, Matrix out) {
  const Place at = packs.own();
  if (at.count > 0) out.store(at, {});
}

// Row r of `out` is row indices[r] of `in`, or without indices row r.
template <class In, class Out>
struct CopyRows {
  static constexpr int batch = batch_of<In>(4);

  __device__ auto load(Place at) const {
    return in.load(indices != nullptr ? at.in_row(indices[at.row]) : at);
  }
  __device__ void store(Place at, const Pack& values) const { out.store(at, values); }

  In in;
  const int32_t* indices;
  Out out;
};

void copy_rows(const Queue& queue, const Tensor& in, const int32_t* indices, const Tensor& out) {
  if (Bf16s::fits(in, out)) return launch_map(queue, packs_of(out), CopyRows<Bf16s, Bf16s>{in, indices, out});
  if (Floats::fits(in) && Bf16s::fits(out)) {
    return launch_map(queue, packs_of(out), CopyRows<Floats, Bf16s>{in, indices, out});
  }
  launch_map(queue, packs_of(out), CopyRows<Matrix, Matrix>{in, indices, out});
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

template <class View>
struct ScaleMap {
  static constexpr int batch = batch_of<View>(2);

  explicit ScaleMap(const op::Scale& op)
      : in(op.in), addend(op.addend), out(op.out), factor(op.factor), mask(op.mask) {}

  __device__ auto load(Place at) const {
    return std::array{in.load(at), addend.load_or_zero(static_cast<bool>(addend), at)};
  }
  template <class Loaded>
  __device__ void store(Place at, const Loaded& loaded) const {
    const Pack scaled = loaded[0] * factor;
    const uint64_t key = mask.key_of(at.row);
    const Pack kept = make_pack([&](int i) { return mask.keeps(key, at.column + i) ? scaled[i] : 0; });
    out.store(at, kept + loaded[1]);
  }

  View in, addend, out;
  float factor;
  DropoutMask mask;
};

__device__ Pack sigmoid(const Pack& x) {
  return make_pack([&](int i) { return 1 / (1 + fast_exp2(x[i] * -std::numbers::log2e_v<float>)); });
}

template <class View>
struct SwiGluMap {
  static constexpr int batch = batch_of<View>(2);

  __device__ auto load(Place at) const { return std::array{gate.load(at), up.load(at)}; }
  template <class Loaded>
  __device__ void store(Place at, const Loaded& loaded) const {
    const Pack x = loaded[0];
    out.store(at, x * sigmoid(x) * loaded[1]);
  }

  View gate, up, out;
};

template <class View>
struct SwiGluBackwardMap {
  static constexpr int batch = batch_of<View>(2);

  __device__ auto load(Place at) const { return std::array{gate.load(at), up.load(at), d_out.load(at)}; }
  template <class Loaded>
  __device__ void store(Place at, const Loaded& loaded) const {
    const Pack x = loaded[0];
    const Pack factor = loaded[1];
    const Pack gradient = loaded[2];
    const Pack share = sigmoid(x);
    const Pack silu = x * share;
    const Pack slope = make_pack([&](int i) { return std::fma(silu[i], 1 - share[i], share[i]); });
    gate.store(at, gradient * factor * slope);
    up.store(at, gradient * silu);
    d_out.store(at, silu * factor);
  }

  View gate, up, d_out;
};

template <template <class> class Map>
void launch_on_three(const Queue& queue, const Tensor& first, const Tensor& second, const Tensor& third) {
  if (Bf16s::fits(first, second, third)) {
    return launch_map(queue, packs_of(third), Map<Bf16s>{first, second, third});
  }
  launch_map(queue, packs_of(third), Map<Matrix>{first, second, third});
}

}  // namespace

void execute(const Queue& queue, const op::Zero& op) {
  launch_on_packs(zero_kernel, queue, packs_of(op.out), op.out);
}

void execute(const Queue& queue, const op::Convert& op) {
  expect(op.in.rows == op.out.rows && op.in.columns == op.out.columns, "a conversion between equal shapes");
  if (op.in.data == op.out.data) return;
  copy_rows(queue, op.in, nullptr, op.out);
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
  copy_rows(queue, op.table, op.indices.row<int32_t>(), op.out);
}

void execute(const Queue& queue, const op::Scale& op) {
  if (Bf16s::fits(op.in, op.addend, op.out)) return launch_map(queue, packs_of(op.out), ScaleMap<Bf16s>(op));
  if (Floats::fits(op.in, op.addend, op.out)) {
    return launch_map(queue, packs_of(op.out), ScaleMap<Floats>(op));
  }
  launch_map(queue, packs_of(op.out), ScaleMap<Matrix>(op));
}

void execute(const Queue& queue, const op::SwiGlu& op) {
  launch_on_three<SwiGluMap>(queue, op.gate, op.up, op.out);
}

void execute(const Queue& queue, const op::SwiGluBackward& op) {
  launch_on_three<SwiGluBackwardMap>(queue, op.gate, op.up, op.d_out);
}

}  // namespace zrun::cuda
