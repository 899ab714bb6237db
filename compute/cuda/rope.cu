// Rotary position embeddings, and the column sums of their result.

#include <utility>

#include "compute/cuda/map.cuh"

namespace zrun::cuda {
namespace {

// The packs cover the first half of each head's rotated channels, with a row for each head of each token.
template <class View, class Table>
struct RopeMap {
  static constexpr int batch = 1;  // It has six loads already.

  struct Loaded {
    decltype(std::declval<View>().load({})) first, second;
    Pack cosine, sine;
  };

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

  __device__ Loaded load(Place at) const {
    const Place low = in_x(at);
    const Place angles = at.in_row(positions[low.row]);
    return {x.load(low), x.load(low.shifted(half)), table.load(angles), table.load(angles.shifted(half))};
  }

  // Returns both rotated packs, before they are rounded.
  __device__ std::array<Pack, 2> store(Place at, const Loaded& loaded) const {
    const Pack first = loaded.first;
    const Pack second = loaded.second;
    const Pack sine = loaded.sine * direction;
    const Pack low =
        make_pack([&](int i) { return std::fma(-second[i], sine[i], first[i] * loaded.cosine[i]); });
    const Pack high =
        make_pack([&](int i) { return std::fma(first[i], sine[i], second[i] * loaded.cosine[i]); });
    x.store(in_x(at), low);
    x.store(in_x(at).shifted(half), high);
    return {low, high};
  }

  View x;
  Table table;
  const int32_t* positions;
  unsigned heads;
  int64_t head_size;
  int64_t half;
  float direction;
};

using AlignedRope = RopeMap<Bf16s, Floats>;

// A thread keeps two packs of one head while its block walks over every gridDim.y-th token. The block's sums
// go to its row of `partial_sums`.
__global__ void rotate_and_sum_kernel(int64_t tokens, AlignedRope rope, Floats partial_sums) {
  const auto head_packs = static_cast<unsigned>(rope.half / pack_elements);
  const unsigned index = (blockIdx.x * blockDim.x) + threadIdx.x;
  const unsigned head = index / head_packs;
  if (head >= rope.heads) return;
  const auto place = [&](int64_t token) {
    return Place{(token * rope.heads) + head, int64_t{index % head_packs} * pack_elements};
  };
  Pack low_sum{};
  Pack high_sum{};
  for_each_loaded<2>(
      int64_t{blockIdx.y}, tokens, int64_t{gridDim.y}, [&](int64_t token) { return rope.load(place(token)); },
      [&](int64_t token, const AlignedRope::Loaded& loaded) {
        const std::array<Pack, 2> rotated = rope.store(place(token), loaded);
        low_sum = low_sum + widen_pairs(round_to_pairs(rotated[0]));
        high_sum = high_sum + widen_pairs(round_to_pairs(rotated[1]));
      });
  const Place low = rope.in_x(place(blockIdx.y));
  partial_sums.store(low, low_sum);
  partial_sums.store(low.shifted(rope.half), high_sum);
}

// Returns false, and does nothing, if some channels are not rotated or the workspace is too small.
bool try_rotate_and_sum(const Queue& queue, const op::Rope& op) {
  constexpr int64_t grid_threads = 64 * kibi;  // As for the norm's backward pass, with twice the packs.
  if (op.table.columns != op.head_size || op.x.elements() == 0) return false;
  const int64_t row_threads = op.x.columns / 2 / pack_elements;
  const int64_t row_blocks = ceil_div(row_threads, 256);
  const int threads = threads_for(ceil_div(row_threads, row_blocks), 256);
  const int64_t groups = std::min({ceil_div(op.x.rows, 2), grid_threads / (row_blocks * threads),
                                   queue.workspace.columns / 2 / op.x.columns});
  if (groups == 0) return false;
  const Tensor partial_sums = queue.workspace.shaped(groups, op.x.columns);
  launch(rotate_and_sum_kernel,
         {dim3(static_cast<unsigned>(row_blocks), static_cast<unsigned>(groups)), threads}, queue.stream,
         op.x.rows, AlignedRope(op), partial_sums);
  sum_columns(queue.after(partial_sums), {partial_sums}, op.column_sums, op.accumulate_sums);
  return true;
}

}  // namespace

void execute(const Queue& queue, const op::Rope& op) {
  const Packs packs{op.x.rows * (op.x.columns / op.head_size), op.table.columns / 2};
  expect(std::in_range<unsigned>(packs.rows), "fewer than 2^32 heads in a micro-batch");
  const bool is_aligned = Bf16s::fits(op.x) && Floats::fits(op.table) && packs.columns % pack_elements == 0 &&
                          op.head_size % pack_elements == 0;
  if (is_aligned && op.column_sums && try_rotate_and_sum(queue, op)) return;
  if (is_aligned) {
    launch_map(queue, packs, AlignedRope(op));
  } else {
    launch_map(queue, packs, RopeMap<Matrix, Matrix>(op));
  }
  if (op.column_sums) sum_columns(queue, {op.x}, op.column_sums, op.accumulate_sums);
}

}  // namespace zrun::cuda
