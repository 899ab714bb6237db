#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "compute/cuda/launch_shape.h"

// The threads of a kernel. One kernel runs at a time in a process, one block of it, and one thread of that.
namespace zrun::emulated {

struct Kernel {
  cuda::LaunchShape shape;
  std::function<void()> thread;
  const void* function = nullptr;

  uint64_t blocks() const { return uint64_t{shape.blocks.x} * shape.blocks.y * shape.blocks.z; }
};

// Reports a bad shape through cudaGetLastError. `arguments` are searched for pointers that a GPU cannot use.
void launch(Kernel kernel, cudaStream_t stream, std::span<const std::span<const std::byte>> arguments);

// `number` varies the order of blocks and warps from launch to launch.
void run(const Kernel& kernel, uint64_t number);

// Blocks are numbered with x varying fastest.
void run_block(const Kernel& kernel, uint64_t block);

// The tensor-core instructions of a block's first warp. Only its first thread runs beyond the first barrier,
// which is quick, and right as long as the data decides no branch. The block's results are garbage.
int64_t count_multiplies(const Kernel& kernel, uint64_t block);

struct Position {
  uint3 thread;
  uint3 block;
  uint3 threads;
  uint3 blocks;
};

extern Position position;

// The rest is for a kernel's threads. `line` is the caller's: it tells one barrier or instruction from
// another.
void sync_block(int line);
void sync_warp(unsigned mask);
uint64_t shuffle(unsigned mask, uint64_t bits, unsigned source_lane, int line);
unsigned ballot(unsigned mask, bool vote, int line);
void multiply(std::array<float, 4>& sums, const std::array<uint32_t, 4>& a, uint32_t b0, uint32_t b1,
              int line);
std::array<uint32_t, 4> load_matrices(const void* row, bool transposed, int line);

void* dynamic_shared_memory();
void start_copy(void* shared, const void* global, bool present);
void commit_copies();
void await_copies(int pending_groups);

}  // namespace zrun::emulated
