#pragma once

#include <memory>

#include "compute/cuda/gpu.h"
#include "compute/cuda/kernels.h"

namespace zrun::cuda {

// Matmuls through cuBLASLt, for one queue. A shape's algorithm is the first that the library's
// heuristic names, never the winner of a timing, so that it is the same on every rank and in every run.
class MatmulPlans {
 public:
  // Loads the library. The GPU must be current.
  MatmulPlans(const Queue& queue, const GpuOptions& options);
  ~MatmulPlans();

  // Uses the plain kernel if the library cannot serve the operation.
  void multiply(const op::Matmul& op, AddendMode mode);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace zrun::cuda
