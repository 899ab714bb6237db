#pragma once

#include "compute/cuda/aligned.cuh"

// The kernel of an element-wise operation.
namespace zrun::cuda {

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

}  // namespace zrun::cuda
