// Operations that add rows to one another. None uses an atomic, so each sum has one order.

#include "compute/cuda/kernels.h"
#include "compute/cuda/rows.cuh"

namespace zrun::cuda {
namespace {

// Row p of `out` is the sum of the p-th group of rows.
__global__ void sum_row_groups_kernel(Packs packs, int64_t rows, Matrix values, Matrix factors,
                                      const float* row_factors, Matrix out, bool accumulate) {
  const Place at = packs.own();
  if (at.count == 0) return;
  const int64_t group = ceil_div(rows, packs.rows);
  const int64_t end = std::min((at.row + 1) * group, rows);
  Pack sum{};
  for (int64_t row = at.row * group; row < end; ++row) {
    const Pack term = values.load(at.in_row(row));
    sum = sum + (factors ? factors.load(at.in_row(row)) * row_factors[row] * term : term);
  }
  out.store(at, sum + out.load_or_zero(accumulate, at));
}

__global__ void fold_kernel(Packs packs, int64_t rows, Matrix pieces, Matrix own_piece, int64_t own_row,
                            Matrix out, bool accumulate, FoldNoise noise) {
  const Place at = packs.own();
  if (at.count == 0) return;
  Pack sum = out.load_or_zero(accumulate, at);
  for (int64_t row = 0; row < rows; ++row) {
    const Pack piece = own_piece && row == own_row ? own_piece.load(at) : pieces.load(at.in_row(row));
    sum = row == 0 && !accumulate ? piece : sum + piece;
    if (!out.is_bf16()) continue;
    const uint64_t key = noise.key_of(row);
    sum = make_pack([&](int i) { return round_for(out, sum[i], noise.at(key, at.column + i)); });
  }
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

// A tree of passes, because one thread for each pack of the result would leave the GPU nearly idle.
void sum_columns(const Queue& queue, ColumnTerms terms, const Tensor& out, bool accumulate) {
  constexpr int64_t group_rows = 32;
  const int64_t stride = round_up(std::max<int64_t>(out.columns, 1), pack_elements);
  Tensor spare = queue.workspace;
  while (true) {
    const int64_t groups = std::min(ceil_div(terms.values.rows, group_rows), spare.columns / 2 / stride);
    const bool last = groups <= 1;
    const Tensor sums = last ? out : spare.shaped(groups, stride).block({0, groups}, {0, out.columns});
    launch_on_packs(sum_row_groups_kernel, queue, packs_of(sums), terms.values.rows, terms.values,
                    terms.factors, terms.row_factors ? terms.row_factors.row<float>() : nullptr, sums,
                    last && accumulate);
    if (last) return;
    terms = {sums};
    spare = spare.slice({groups * stride, spare.columns});
  }
}

void execute(const Queue& queue, const op::SumColumns& op) {
  sum_columns(queue, {op.in}, op.out, op.accumulate);
}

void execute(const Queue& queue, const op::Fold& op) {
  launch_on_packs(fold_kernel, queue, packs_of(op.sum), op.pieces.rows, op.pieces, op.own_piece, op.own_row,
                  op.sum, op.accumulate, op.noise);
}

void execute(const Queue& queue, const op::ScatterAddRows& op) {
  constexpr int64_t rows_for_each_block = 8;
  constexpr int64_t most_blocks = 1021;  // A prime, so that evenly spaced indices spread over all of them.
  const int64_t blocks = std::min(ceil_div(op.in.rows, rows_for_each_block), most_blocks);
  launch_on_rows(scatter_add_kernel, queue, op.in.row_range({0, blocks}), op.in.rows, op.in,
                 op.indices.row<int32_t>(), op.skipped_index, op.table);
}

}  // namespace zrun::cuda
