// Decides whether the flash kernels can serve an operation, and launches them.

#include <utility>

#include "compute/cuda/flash_forward.cuh"
#include "compute/cuda/flash_key_gradients.cuh"
#include "compute/cuda/flash_query_gradient.cuh"
#include "compute/cuda/gpu.h"
#include "compute/cuda/kernels.h"
#include "compute/cuda/split_kv.cuh"

namespace zrun::cuda {
namespace {

using namespace flash;
using Longest = Schedule::Longest;

bool moves_in_pieces(const Tensor& tensor) {
  return tensor.type == DType::bf16 && reinterpret_cast<uintptr_t>(tensor.data) % sizeof(uint4) == 0 &&
         tensor.stride % piece_elements == 0 &&
         std::in_range<uint32_t>(tensor.stride * element_bytes(tensor.type));
}

template <class... Tensors>
bool all_move_in_pieces(const Tensors&... tensors) {
  return (moves_in_pieces(tensors) && ...);
}

bool can_serve(const op::Attention& op) {
  return has_flash_attention(op.q.type, op.head_size) && op.q.rows > 0 &&
         all_move_in_pieces(op.q, op.k, op.v, op.out);
}

bool can_serve(const op::AttentionBackward& op) {
  return can_serve(op.forward) && all_move_in_pieces(op.d_out, op.d_q, op.d_k, op.d_v);
}

bool can_serve(const op::CachedAttention& op) {
  return has_flash_attention(op.q.type, op.head_size) && op.q.rows > 0 &&
         all_move_in_pieces(op.q, op.k, op.v, op.out, op.keys, op.values);
}

unsigned blocks_for_pieces(int64_t elements) {
  return static_cast<unsigned>(ceil_div(elements / piece_elements, block_threads));
}

template <int Size>
void run(const Queue& queue, const op::Attention& op) {
  static_assert(forward_shared_bytes<Size> <= most_shared_bytes);
  const Problem problem(op);
  const Schedule schedule(problem, op.q.columns / op.head_size, forward_queries<Size>, Longest::last_tile);
  launch(attend<Size>, schedule.shape(forward_shared_bytes<Size>), queue.stream, problem, schedule,
         Heads(op.out));
}

template <int Size>
void run_key_gradients(const Queue& queue, const op::AttentionBackward& op) {
  static_assert(key_gradient_shared_bytes<Size> <= most_shared_bytes);
  const Problem problem(op.forward);
  const Gradients gradients(op);
  const int64_t tile_blocks = op.d_k.columns / op.forward.head_size * key_tile_blocks<Size>;
  const HeadSplits splits(op.forward, tile_blocks * ceil_div(op.d_k.rows, backward_rows), queue.workspace);
  const Schedule schedule(problem, tile_blocks * splits.count(), backward_rows, Longest::first_tile);
  const LaunchShape shape = schedule.shape(key_gradient_shared_bytes<Size>);
  if constexpr (Size <= largest_narrow_size) {
    launch(differentiate_keys<Size>, shape, queue.stream, problem, schedule, gradients, splits);
  } else {
    launch(differentiate_wide_keys<Size>, shape, queue.stream, problem, schedule, gradients, splits);
  }
  if (splits.count() == 1) return;
  launch(add_splits, {dim3(blocks_for_pieces(op.d_k.elements()), 2), block_threads}, queue.stream, splits,
         gradients);
}

template <int Size>
void run(const Queue& queue, const op::AttentionBackward& op) {
  static_assert(query_gradient_shared_bytes<Size> <= most_shared_bytes);
  compute_row_dots(queue, op);
  run_key_gradients<Size>(queue, op);
  const Problem problem(op.forward);
  const Schedule schedule(problem, op.d_q.columns / op.forward.head_size, backward_rows, Longest::last_tile);
  launch(differentiate_queries<Size>, schedule.shape(query_gradient_shared_bytes<Size>), queue.stream,
         problem, schedule, Gradients(op));
}

template <int Size>
void run(const Queue& queue, const op::CachedAttention& op) {
  static_assert(split_kv_shared_bytes<Size> <= most_shared_bytes);
  // The host does not know the lengths, so blocks for splits that do not exist end at once. Beyond this many,
  // a block takes several splits instead, which does not change their results.
  constexpr int64_t enough_blocks = 4096;
  const int64_t most_keys = op.window > 0 ? std::min(op.window, op.keys.rows) : op.keys.rows;
  const int64_t most_splits = std::min<int64_t>(ceil_div(most_keys, least_split_keys), most_kv_splits);
  const int64_t most_sequences = queue.workspace.elements() / Decoding::workspace_elements(op);
  expect(most_sequences > 0, "a workspace with room for one sequence's splits");
  const int64_t at_once = ceil_div(op.q.rows, ceil_div(op.q.rows, most_sequences));
  for (int64_t first = 0; first < op.q.rows; first += at_once) {
    const Range sequences{first, std::min(first + at_once, op.q.rows)};
    const Decoding decoding(op, sequences, queue.workspace);
    dim3 blocks(static_cast<unsigned>(sequences.size()),
                decoding.heads / decoding.group * decoding.group_strips);
    blocks.z =
        static_cast<unsigned>(std::min(ceil_div(enough_blocks, int64_t{blocks.x} * blocks.y), most_splits));
    launch(attend_to_splits<Size>, {blocks, block_threads, split_kv_shared_bytes<Size>}, queue.stream,
           decoding);
    launch(combine_splits, {dim3(blocks.x, blocks_for_pieces(op.q.columns)), block_threads}, queue.stream,
           decoding);
  }
}

// A head is padded to the next of three sizes, because each one more costs compile time and binary size.
template <class Operation>
bool try_run(const Queue& queue, const Operation& op, int64_t head_size) {
  if (!can_serve(op)) return false;
  if (head_size <= 64) {
    run<64>(queue, op);
  } else if (head_size <= 128) {
    run<128>(queue, op);
  } else {
    run<256>(queue, op);
  }
  return true;
}

}  // namespace

bool try_flash_attention(const Queue& queue, const op::Attention& op) {
  return try_run(queue, op, op.head_size);
}

bool try_flash_attention(const Queue& queue, const op::AttentionBackward& op) {
  return try_run(queue, op, op.forward.head_size);
}

bool try_flash_attention(const Queue& queue, const op::CachedAttention& op) {
  return try_run(queue, op, op.head_size);
}

}  // namespace zrun::cuda
