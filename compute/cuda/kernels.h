#pragma once

#include <cuda_runtime_api.h>

#include "compute/operations.h"

namespace zrun::cuda {

// Where a kernel runs, and memory that it may use until the next operation.
struct Queue {
  cudaStream_t stream = nullptr;
  Tensor workspace;  // An f32 vector.

  // The same queue, with what is left of the workspace after `taken`, its leading elements.
  Queue after(const Tensor& taken) const {
    return {stream, workspace.slice({taken.elements(), workspace.columns})};
  }
};

void execute(const Queue& queue, const op::Zero& op);
void execute(const Queue& queue, const op::Copy& op);
void execute(const Queue& queue, const op::Convert& op);
void execute(const Queue& queue, const op::Dequantize& op);
void execute(const Queue& queue, const op::AddNoise& op);
void execute(const Queue& queue, const op::Scale& op);
void execute(const Queue& queue, const op::SumColumns& op);
void execute(const Queue& queue, const op::GatherRows& op);
void execute(const Queue& queue, const op::ScatterAddRows& op);
void execute(const Queue& queue, const op::RmsNorm& op);
void execute(const Queue& queue, const op::RmsNormBackward& op);
void execute(const Queue& queue, const op::Rope& op);
void execute(const Queue& queue, const op::CachedAttention& op);
void execute(const Queue& queue, const op::SwiGlu& op);
void execute(const Queue& queue, const op::SwiGluBackward& op);
void execute(const Queue& queue, const op::CrossEntropy& op);
void execute(const Queue& queue, const op::DrawTokens& op);
void execute(const Queue& queue, const op::Fold& op);
void execute(const Queue& queue, const op::SumRowSquares& op);
void execute(const Queue& queue, const op::Sum& op);
void execute(const Queue& queue, const op::AdamW& op);
void execute(const Queue& queue, const op::RandomNormal& op);

// The references of the fast kernels. They serve every shape and type.
void execute(const Queue& queue, const op::Matmul& op);
void execute(const Queue& queue, const op::Attention& op);
void execute(const Queue& queue, const op::AttentionBackward& op);

// values[i, j] * factors[i, j] * row_factors[i]. The factors are both present or both absent.
struct ColumnTerms {
  Tensor values;
  Tensor factors;
  Tensor row_factors;
};

// Uses the queue's workspace.
void sum_columns(const Queue& queue, ColumnTerms terms, const Tensor& out, bool accumulate);

// Fills op.row_dots with each head's d_out . out. Both backward passes start with it.
void compute_row_dots(const Queue& queue, const op::AttentionBackward& op);

// Each returns false, and does nothing, if the tensor cores cannot serve the operation.
bool try_flash_attention(const Queue& queue, const op::Attention& op);
bool try_flash_attention(const Queue& queue, const op::AttentionBackward& op);
bool try_flash_attention(const Queue& queue, const op::CachedAttention& op);

}  // namespace zrun::cuda
