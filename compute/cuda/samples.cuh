#pragma once

#include "compute/cuda/intrinsics.cuh"
#include "compute/operations.h"

namespace zrun::cuda {

// The attention mask. Each bound grows with its token, so a tile's are those of its first and last.
struct Samples {
  explicit Samples(const op::Attention& op)
      : starts(op.sample_starts.row<int32_t>()),
        count(static_cast<int>(op.sample_starts.columns - 1)),
        window(static_cast<int>(op.window > 0 ? std::min(op.window, op.q.rows) : op.q.rows)) {}

  __device__ int sample_of(int token) const {
    int low = 0;
    int high = count - 1;
    while (low < high) {
      const int middle = low + ((high - low + 1) / 2);
      if (starts[middle] <= token) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  // `query` sees the keys from this one to itself.
  __device__ int first_key(int query) const { return std::max(starts[sample_of(query)], query - window + 1); }

  // `key` is seen by the queries from itself to just before this one.
  __device__ int end_of_queries(int key) const {
    return key + std::min(starts[sample_of(key) + 1] - key, int{window});
  }

  const int32_t* starts;
  int count;
  int window;
};

}  // namespace zrun::cuda
