// Operations in which each element of the result needs only a few of the inputs'.

#include <numbers>
#include <utility>

#include "compute/cuda/aligned.cuh"
#include "core/quantized_weights.h"

namespace zrun::cuda {
namespace {

__global__ void zero_kernel(Packs packs, Matrix out) {
  const Place at = packs.own();
  if (at.count > 0) out.store(at, {});
}

// A Map has load(Place), which reads all that one pack of the result needs, and store(Place, loaded). A
// thread loads for Map::batch packs before it stores any. Indices have 32 bits, because a 64-bit division
// branches.
template <class Map>
__global__ void map_kernel(Packs packs, int64_t first_row, Map map) {
  const auto row_packs = static_cast<unsigned>(ceil_div(packs.columns, pack_elements));
  const auto place = [&](unsigned index) {
    return place_at(first_row + (index / row_packs), int64_t{index % row_packs} * pack_elements,
                    packs.columns);
  };
  const unsigned first = blockIdx.x * blockDim.x * Map::batch;
  const unsigned end =
      std::min(first + (blockDim.x * Map::batch), static_cast<unsigned>(packs.rows) * row_packs);
  for_each_loaded<Map::batch>(
      first + threadIdx.x, end, blockDim.x, [&](unsigned index) { return map.load(place(index)); },
      [&](unsigned index, const auto& loaded) { map.store(place(index), loaded); });
}

template <class Map>
void launch_map(const Queue& queue, Packs packs, const Map& map) {
  constexpr int64_t most_packs = int64_t{1} << 31;
  const int64_t row_packs = ceil_div(packs.columns, pack_elements);
  if (row_packs == 0) return;
  expect(row_packs <= most_packs, "a row of at most 2^34 elements");
  for_each_chunk({0, packs.rows}, most_packs / row_packs, [&](Range rows) {
    const int64_t tasks = ceil_div(rows.size() * row_packs, Map::batch);
    const int threads = threads_for(tasks, 256);
    launch(map_kernel<Map>, {static_cast<unsigned>(ceil_div(tasks, threads)), threads}, queue.stream,
           Packs{rows.size(), packs.columns}, rows.begin, map);
  });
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

__global__ void add_bias_kernel(Packs packs, Matrix bias, Matrix out) {
  const Place at = packs.own();
  if (at.count > 0) out.store(at, out.load(at) + bias.load(at.in_row(0)));
}

// The packs cover the first half of each head's rotated channels, with a row for each head of each token.
template <class View, class Table>
struct RopeMap {
  static constexpr int batch = 1;  // It has six loads already.

  explicit RopeMap(const op::Rope& op)
      : x(op.x),
        table(op.table),
        positions(op.positions.row<int32_t>()),
        heads(static_cast<unsigned>(op.x.columns / op.head_size)),
        head_size(op.head_size),
        half(op.table.columns / 2),
        direction(op.inverse ? -1.0F : 1.0F) {}

  __device__ Place in_x(Place at) const {
    const auto row = static_cast<unsigned>(at.row);
    return at.in_row(row / heads).shifted(row % heads * head_size);
  }
  __device__ std::array<Pack, 4> load(Place at) const {
    const Place low = in_x(at);
    const Place angles = at.in_row(positions[low.row]);
    return {x.load(low), x.load(low.shifted(half)), table.load(angles), table.load(angles.shifted(half))};
  }
  __device__ void store(Place at, const std::array<Pack, 4>& loaded) const {
    const Pack& first = loaded[0];
    const Pack& second = loaded[1];
    const Pack& cosine = loaded[2];
    const Pack sine = loaded[3] * direction;
    x.store(in_x(at), make_pack([&](int i) { return std::fma(-second[i], sine[i], first[i] * cosine[i]); }));
    x.store(in_x(at).shifted(half),
            make_pack([&](int i) { return std::fma(first[i], sine[i], second[i] * cosine[i]); }));
  }

  View x;
  Table table;
  const int32_t* positions;
  unsigned heads;
  int64_t head_size;
  int64_t half;
  float direction;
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
  if (Floats::fits(op.in, op.addend, op.out))
    return launch_map(queue, packs_of(op.out), ScaleMap<Floats>(op));
  launch_map(queue, packs_of(op.out), ScaleMap<Matrix>(op));
}

void execute(const Queue& queue, const op::AddBias& op) {
  launch_on_packs(add_bias_kernel, queue, packs_of(op.out), op.bias, op.out);
}

void execute(const Queue& queue, const op::Rope& op) {
  const Packs packs{op.x.rows * (op.x.columns / op.head_size), op.table.columns / 2};
  expect(std::in_range<unsigned>(packs.rows), "fewer than 2^32 heads in a micro-batch");
  if (Bf16s::fits(op.x) && Floats::fits(op.table) && packs.columns % pack_elements == 0 &&
      op.head_size % pack_elements == 0) {
    return launch_map(queue, packs, RopeMap<Bf16s, Floats>(op));
  }
  launch_map(queue, packs, RopeMap<Matrix, Matrix>(op));
}

void execute(const Queue& queue, const op::SwiGlu& op) {
  launch_on_three<SwiGluMap>(queue, op.gate, op.up, op.out);
}

void execute(const Queue& queue, const op::SwiGluBackward& op) {
  launch_on_three<SwiGluBackwardMap>(queue, op.gate, op.up, op.d_out);
}

}  // namespace zrun::cuda
