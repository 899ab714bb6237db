#pragma once

// Tiles of one attention head: copies between global and shared memory, and matmuls on them.
//
// A warp computes strips of 16 rows. Of each 16x8 part of a strip, lane l holds columns 2 (l % 4) and the
// next, in rows l / 4 and l / 4 + 8 (PTX ISA, "Matrix Fragments for mma.m16n8k16 with floating point type").

#include <cmath>

#include "compute/cuda/intrinsics.cuh"
#include "core/tensor.h"

namespace zrun::cuda::flash {

constexpr int block_warps = 4;
constexpr int block_threads = block_warps * warp_lanes;
constexpr int strip_rows = 16;
constexpr int piece_elements = 8;  // The 16 bytes that a thread moves at once.

// The remainder tells the compiler the range, so that dividing these is a shift.
__device__ inline int thread_index() { return static_cast<int>(threadIdx.x % block_threads); }
__device__ inline int lane_index() { return thread_index() % warp_lanes; }
__device__ inline int warp_index() { return thread_index() / warp_lanes; }

// A [tokens, heads * size] tensor in global memory. With a 32-bit stride a row's 64-bit address takes one
// instruction.
struct Heads {
  explicit Heads(const Tensor& tensor)
      : data(tensor.row<Bf16>()),
        row_bytes(static_cast<uint32_t>(tensor.stride * element_bytes(tensor.type))),
        tokens(static_cast<int>(tensor.rows)) {}

  __device__ void* at(int token, int column) const {
    return reinterpret_cast<char*>(data + column) + (uint64_t{row_bytes} * static_cast<uint32_t>(token));
  }

  Bf16* data;
  uint32_t row_bytes;
  int tokens;
};

// The columns of one head in such a tensor.
struct Head {
  int first_column;
  int size;
};

// A piece that is summed in fp32 from the results of several blocks.
class PieceSum {
 public:
  __device__ void add(const float* piece, float factor) {
    const auto* halves = reinterpret_cast<const float4*>(piece);
    const float4 low = halves[0];
    const float4 high = halves[1];
    const std::array terms{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < piece_elements; ++i) sums_[i] = std::fma(terms[i], factor, sums_[i]);
  }

  __device__ void store(void* target) const {
    *static_cast<uint4*>(target) = uint4{pack_bf16(sums_[0], sums_[1]), pack_bf16(sums_[2], sums_[3]),
                                         pack_bf16(sums_[4], sums_[5]), pack_bf16(sums_[6], sums_[7])};
  }

 private:
  std::array<float, piece_elements> sums_{};
};

// A lane's part of a 16x16 left operand: the upper and the lower left quarter, then those on the right.
using Fragment = std::array<uint32_t, 4>;

// A lane's part of a [Strips * 16, Columns] result.
template <int Strips, int Columns>
struct Sums {
  static constexpr int lane_rows = Strips * 2;
  static constexpr int lane_columns = Columns / 4;

  // Where the lane's rows and columns lie in the warp's.
  __device__ static int warp_row(int row) { return (row * 8) + (lane_index() / 4); }
  __device__ static int warp_column(int column) { return (lane_index() % 4 * 2) + past_first(column); }
  __device__ static int past_first(int column) { return (column / 2 * 8) + (column % 2); }

  __device__ float& at(int row, int column) {
    return parts[row / 2][column / 2][(row % 2 * 2) + (column % 2)];
  }

  __device__ void scale_row(int row, float factor) {
#pragma unroll
    for (int column = 0; column < lane_columns; ++column) at(row, column) *= factor;
  }

  __device__ void scale(float factor) {
#pragma unroll
    for (int row = 0; row < lane_rows; ++row) scale_row(row, factor);
  }

  // Writes the first `rows` and `columns` to an fp32 matrix.
  __device__ void store(float* corner, int stride, int rows, int columns) {
#pragma unroll
    for (int row = 0; row < lane_rows; ++row) {
      if (warp_row(row) >= rows) continue;
      const int offset = warp_row(row) * stride;
      float* target = corner + offset;
#pragma unroll
      for (int column = 0; column < lane_columns; column += 2) {
        if (past_first(column) >= columns) continue;
        *reinterpret_cast<float2*>(target + warp_column(column)) = {at(row, column), at(row, column + 1)};
      }
    }
  }

  // Two neighbouring parts have the layout of a left operand, so a result feeds the next matmul in place.
  __device__ Fragment fragment(int strip, int step) const {
    const std::array<float, 4>& left = parts[strip][step * 2];
    const std::array<float, 4>& right = parts[strip][(step * 2) + 1];
    return {pack_bf16(left[0], left[1]), pack_bf16(left[2], left[3]), pack_bf16(right[0], right[1]),
            pack_bf16(right[2], right[3])};
  }

  std::array<std::array<std::array<float, 4>, Columns / 8>, Strips> parts{};
};

// [Rows, Size] in shared memory. A smaller head is padded with zeros, which change no dot product.
template <int Rows, int Size>
struct Tile {
  // The padding spreads a piece of each of eight rows over all the banks, and unlike a swizzle it leaves
  // every address a constant away from the lane's first.
  static constexpr int stride = Size + piece_elements;
  static constexpr int elements = Rows * stride;
  static constexpr int bytes = elements * static_cast<int>(sizeof(Bf16));
  static constexpr int row_pieces = Size / piece_elements;

  __device__ Bf16* at(int row, int column) const { return data + ((row * stride) + column); }
  __device__ Bf16* end() const { return data + elements; }

  // A value that is kept in a row's padding, because the widest tiles leave no other shared memory.
  template <class Value>
  __device__ Value& beside(int row) const {
    static_assert(sizeof(Value) <= piece_elements * sizeof(Bf16));
    return *reinterpret_cast<Value*>(at(row, Size));
  }

  // This warp's share of the rows.
  __device__ Tile<Rows / block_warps, Size> of_warp() const {
    return {at(warp_index() * (Rows / block_warps), 0)};
  }

  // Whole block. `source` is like Heads. Rows past its last token become zeros.
  template <class Source>
  __device__ void start_load(const Source& source, int first_token, Head head) const {
    constexpr int rows_at_once = block_threads / row_pieces;
    static_assert(Rows % rows_at_once == 0);
    const int first_row = thread_index() / row_pieces;
    const int column = thread_index() % row_pieces * piece_elements;
    const int source_column = head.first_column + std::min(column, head.size - piece_elements);
#pragma unroll
    for (int row = 0; row < Rows; row += rows_at_once) {
      const int token = first_token + first_row + row;
      start_copy(at(first_row + row, column), source.at(std::min(token, source.tokens - 1), source_column),
                 token < source.tokens && column < head.size);
    }
  }

  // Whole warp, on rows that no other warp uses. They pass through the tile to leave in whole pieces.
  __device__ void store(Sums<Rows / strip_rows, Size>& sums, const Heads& target, int first_token,
                        Head head) const {
#pragma unroll
    for (int row = 0; row < sums.lane_rows; ++row) {
#pragma unroll
      for (int column = 0; column < sums.lane_columns; column += 2) {
        *reinterpret_cast<uint32_t*>(at(sums.warp_row(row), sums.warp_column(column))) =
            pack_bf16(sums.at(row, column), sums.at(row, column + 1));
      }
    }
    __syncwarp();
    const int column = lane_index() % row_pieces * piece_elements;
#pragma unroll
    for (int first_row = 0; first_row < Rows; first_row += warp_lanes / row_pieces) {
      const int row = first_row + (lane_index() / row_pieces);
      if (first_token + row < target.tokens && column < head.size) {
        *static_cast<uint4*>(target.at(first_token + row, head.first_column + column)) =
            *reinterpret_cast<const uint4*>(at(row, column));
      }
    }
  }

  // The lane's address for loading the quarters of a 16x16 square: down, then across, or the other way.
  __device__ const Bf16* quarters_down(int strip, int step) const {
    return at(lane_index() % 16, lane_index() / 16 * 8) + square_offset(strip, step);
  }
  __device__ const Bf16* quarters_across(int strip, int step) const {
    return at((lane_index() / 16 * 8) + (lane_index() % 8), lane_index() / 8 % 2 * 8) +
           square_offset(strip, step);
  }
  __device__ static int square_offset(int strip, int step) { return ((strip * stride) + step) * 16; }

  __device__ Fragment fragment(int strip, int step) const {
    return load_fragments(quarters_down(strip, step));
  }

  Bf16* data;
};

// A left operand in registers: sums rounded to bf16, or a tile's rows.
template <int Strips, int Columns>
struct Held {
  template <class Source>
  __device__ explicit Held(const Source& source) {
#pragma unroll
    for (int strip = 0; strip < Strips; ++strip) {
#pragma unroll
      for (int step = 0; step < Columns / 16; ++step) fragments[strip][step] = source.fragment(strip, step);
    }
  }

  __device__ Fragment fragment(int strip, int step) const { return fragments[strip][step]; }

  std::array<std::array<Fragment, Columns / 16>, Strips> fragments;
};

// Beyond this size a warp's registers hold one strip of sums, and no operand beside it.
constexpr int largest_narrow_size = 128;

// A warp's rows of a tile as a left operand, in registers if there is room, to spare shared memory's
// bandwidth.
template <int Size>
using LeftRows = std::conditional_t<Size <= largest_narrow_size, Held<1, Size>, Tile<strip_rows, Size>>;

// sums += left right, over a depth of 16 a step. load_right(step, square) gives two right operands.
template <int Steps, int Strips, int Columns, class Left, class LoadRight>
__device__ void accumulate(Sums<Strips, Columns>& sums, const Left& left, const LoadRight& load_right) {
#pragma unroll
  for (int step = 0; step < Steps; ++step) {
    std::array<Fragment, Strips> lefts;
#pragma unroll
    for (int strip = 0; strip < Strips; ++strip) lefts[strip] = left.fragment(strip, step);
#pragma unroll
    for (int square = 0; square < Columns / 16; ++square) {
      const Fragment right = load_right(step, square);
#pragma unroll
      for (int strip = 0; strip < Strips; ++strip) {
        multiply_fragments(sums.parts[strip][square * 2], lefts[strip], right[0], right[1]);
        multiply_fragments(sums.parts[strip][(square * 2) + 1], lefts[strip], right[2], right[3]);
      }
    }
  }
}

// Whole warp. The dot product of each row of `left` with each row of `right`.
template <int Strips, class Left, int Rows, int Size>
__device__ Sums<Strips, Rows> dot_rows(const Left& left, const Tile<Rows, Size>& right) {
  Sums<Strips, Rows> dots;
  accumulate<Size / 16>(
      dots, left, [&](int step, int square) { return load_fragments(right.quarters_across(square, step)); });
  return dots;
}

// Whole warp. sums += weights rows, over the rows' first `Columns`, with the weights rounded to bf16.
template <int Strips, int Columns, class Weights, int Rows, int Size>
__device__ void add_weighted_rows(Sums<Strips, Columns>& sums, const Weights& weights,
                                  const Tile<Rows, Size>& rows) {
  accumulate<Rows / 16>(sums, weights, [&](int step, int square) {
    return load_fragments_transposed(rows.quarters_down(step, square));
  });
}

}  // namespace zrun::cuda::flash
