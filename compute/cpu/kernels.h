#pragma once

#include <string_view>

#include "compute/cpu/workers.h"
#include "compute/operations.h"

namespace zrun::cpu {

void execute(Workers& workers, const op::Zero& op);
void execute(Workers& workers, const op::Copy& op);
void execute(Workers& workers, const op::Convert& op);
void execute(Workers& workers, const op::Dequantize& op);
void execute(Workers& workers, const op::AddNoise& op);
void execute(Workers& workers, const op::Scale& op);
void execute(Workers& workers, const op::Matmul& op);
void execute(Workers& workers, const op::SumColumns& op);
void execute(Workers& workers, const op::GatherRows& op);
void execute(Workers& workers, const op::ScatterAddRows& op);
void execute(Workers& workers, const op::RmsNorm& op);
void execute(Workers& workers, const op::RmsNormBackward& op);
void execute(Workers& workers, const op::Rope& op);
void execute(Workers& workers, const op::Attention& op);
void execute(Workers& workers, const op::AttentionBackward& op);
void execute(Workers& workers, const op::CachedAttention& op);
void execute(Workers& workers, const op::SwiGlu& op);
void execute(Workers& workers, const op::SwiGluBackward& op);
void execute(Workers& workers, const op::CrossEntropy& op);
void execute(Workers& workers, const op::DrawTokens& op);
void execute(Workers& workers, const op::Fold& op);
void execute(Workers& workers, const op::SumRowSquares& op);
void execute(Workers& workers, const op::Sum& op);
void execute(Workers& workers, const op::AdamW& op);
void execute(Workers& workers, const op::RandomNormal& op);

std::string_view instruction_set_name();

// Building blocks that run on the calling thread.

void zero_tile(const Tensor& tile);
void convert_tile(const Tensor& in, const Tensor& out);
// `tile` itself if it is fp32, else a copy in a scratch slot.
Tensor widened_tile(const Tensor& tile, size_t slot);

// out = scale * op(a) op(b), plus out if `accumulate`; all fp32.
void multiply_tiles(const Tensor& a, const Tensor& b, const Tensor& out, Transpose transpose, float scale,
                    bool accumulate);

}  // namespace zrun::cpu
