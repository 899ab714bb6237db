// Operations that add rows to one another. None uses an atomic, so each sum has one order.

#include "compute/cuda/kernels.h"
#include "compute/cuda/rows.cuh"

namespace zrun::cuda {
namespace {

// The terms of a ColumnTerms that has factors.
struct Products {
  __device__ Pack load(Place at) const { return factors.load(at) * row_factors[at.row] * values.load(at); }

  Matrix values;
  Matrix factors;
  const float* row_factors;
};

// A block is this many packs wide, which is a cache line of bf16, and its threads take turns at the rows.
constexpr int tile_packs = 8;
constexpr int most_tile_threads = 256;

// Row blockIdx.y of `out` is the sum of that group of rows. What it held is added last.
template <class Terms, int Batch>
__global__ void sum_row_groups_kernel(Packs packs, Terms terms, Matrix out, bool accumulate) {
  __shared__ std::array<Pack, most_tile_threads> partials;
  const int64_t column = ((int64_t{blockIdx.x} * tile_packs) + (threadIdx.x % tile_packs)) * pack_elements;
  const Place at = place_at(blockIdx.y, column, packs.columns);
  const int64_t group = ceil_div(packs.rows, gridDim.y);
  const int64_t end = column < packs.columns ? std::min((at.row + 1) * group, packs.rows) : 0;
  Pack sum{};
  for_each_loaded<Batch>((at.row * group) + (threadIdx.x / tile_packs), end, int64_t{blockDim.x / tile_packs},
                         [&](int64_t row) { return terms.load(at.in_row(row)); },
                         [&](int64_t /*row*/, const Pack& term) { sum = sum + term; });
  partials[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= tile_packs || column >= packs.columns) return;
  for (unsigned other = threadIdx.x + tile_packs; other < blockDim.x; other += tile_packs) {
    sum = sum + partials[other];
  }
  out.store(at, sum + out.load_or_zero(accumulate, at));
}

void sum_row_groups(const Queue& queue, const ColumnTerms& terms, const Tensor& sums, bool accumulate) {
  const Tensor& values = terms.values;
  const LaunchShape shape{
      dim3(static_cast<unsigned>(ceil_div(values.columns, int64_t{tile_packs} * pack_elements)),
           static_cast<unsigned>(sums.rows)),
      threads_for(ceil_div(values.rows, sums.rows) * tile_packs, most_tile_threads)};
  const auto launch_with = [&](auto kernel, const auto& source) {
    launch(kernel, shape, queue.stream, packs_of(values), source, sums, accumulate);
  };
  if (terms.factors) {
    return launch_with(sum_row_groups_kernel<Products, 1>,
                       Products{values, terms.factors, terms.row_factors.row<float>()});
  }
  if (Bf16s::fits(values)) return launch_with(sum_row_groups_kernel<Bf16s, 8>, values);
  if (Floats::fits(values)) return launch_with(sum_row_groups_kernel<Floats, 4>, values);
  launch_with(sum_row_groups_kernel<Matrix, 1>, values);
}

template <class Pieces, class Out>
__global__ void fold_kernel(Packs packs, int rows, Pieces pieces, Pieces own_piece, int own_row, Out out,
                            bool accumulate, FoldNoise noise) {
  const Place at = packs.own();
  if (at.count == 0) return;
  Pack sum = out.load_or_zero(accumulate, at);
  const auto load = [&](int row) {
    const bool is_own = own_piece && row == own_row;
    return Pieces(is_own ? own_piece : pieces).load(at.in_row(is_own ? 0 : row));
  };
  for_each_loaded<batch_of<Pieces>(2)>(0, rows, 1, load, [&](int row, const Pack& piece) {
    sum = row == 0 && !accumulate ? piece : sum + piece;
    if (!out.is_bf16()) return;
    const uint64_t key = noise.key_of(row);
    sum = make_pack([&](int i) { return round_for(out, sum[i], noise.at(key, at.column + i)); });
  });
  out.store(at, sum);
}

// A block owns the rows of the table that are equal to its number modulo the grid. Each of its warps reads
// through all the indices, 32 at a time, and adds the rows that are the block's in their order.
__global__ void scatter_add_kernel(int64_t width, int64_t rows, Matrix in, const int32_t* indices,
                                   int64_t skipped_index, Matrix table) {
  for (int64_t first = 0; first < rows; first += warp_lanes) {
    const int64_t looked_at = first + (threadIdx.x % warp_lanes);
    const int32_t index = looked_at < rows ? indices[looked_at] : -1;
    const bool owned =
        index >= 0 && index != skipped_index && static_cast<unsigned>(index) % gridDim.x == blockIdx.x;
    for (unsigned found = __ballot_sync(all_lanes, owned); found != 0; found &= found - 1) {
      const int64_t row = first + __ffs(static_cast<int>(found)) - 1;
      for_own_packs(indices[row], width,
                    [&](Place at) { table.store(at, table.load(at) + in.load(at.in_row(row))); });
    }
  }
}

}  // namespace

// A tree of passes, because a block for each tile of the result would leave the GPU nearly idle. Two passes
// cover a million rows.
void sum_columns(const Queue& queue, ColumnTerms terms, const Tensor& out, bool accumulate) {
  constexpr int64_t group_rows = 1024;
  constexpr int64_t most_groups = 65'535;  // A grid's limit in y.
  if (out.columns == 0) return;
  const int64_t stride = round_up(out.columns, pack_elements);
  Tensor spare = queue.workspace;
  while (true) {
    const int64_t groups =
        std::min({ceil_div(terms.values.rows, group_rows), spare.columns / 2 / stride, most_groups});
    const bool last = groups <= 1;
    const Tensor sums = last ? out : spare.shaped(groups, stride).block({0, groups}, {0, out.columns});
    sum_row_groups(queue, terms, sums, last && accumulate);
    if (last) return;
    terms = {sums};
    spare = spare.slice({groups * stride, spare.columns});
  }
}

void execute(const Queue& queue, const op::SumColumns& op) {
  sum_columns(queue, {op.in}, op.out, op.accumulate);
}

void execute(const Queue& queue, const op::Fold& op) {
  const auto launch_with = [&](auto kernel) {
    launch_on_packs(kernel, queue, packs_of(op.sum), static_cast<int>(op.pieces.rows), op.pieces,
                    op.own_piece, static_cast<int>(op.own_row), op.sum, op.accumulate, op.noise);
  };
  if (Floats::fits(op.pieces, op.own_piece)) {
    if (Floats::fits(op.sum)) return launch_with(fold_kernel<Floats, Floats>);
    if (Bf16s::fits(op.sum)) return launch_with(fold_kernel<Floats, Bf16s>);
  }
  launch_with(fold_kernel<Matrix, Matrix>);
}

void execute(const Queue& queue, const op::ScatterAddRows& op) {
  constexpr int64_t rows_for_each_block = 8;
  constexpr int64_t most_blocks = 1021;  // A prime, so that evenly spaced indices spread over all of them.
  const int64_t blocks = std::min(ceil_div(op.in.rows, rows_for_each_block), most_blocks);
  launch_on_rows(scatter_add_kernel, queue, op.in.row_range({0, blocks}), op.in.rows, op.in,
                 op.indices.row<int32_t>(), op.skipped_index, op.table);
}

}  // namespace zrun::cuda
