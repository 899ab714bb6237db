#pragma once

#include <string>
#include <vector>

#include "compute/check/bench.h"

// How fast a device computes: on random data, after a warm-up, by the host's clock.
namespace zrun::check {

// Repeats the operations for about `seconds`. Fill their inputs with Bench::normal, because zeros would draw
// less power and run faster.
double runs_per_second(Bench& bench, const std::vector<Operation>& operations, double seconds);

// FLOP/s of a [rows, depth] by [depth, columns] matmul. With Transpose::a the result is fp32, as a weight's
// gradient is.
double matmul_flops(Device& device, DType type, int64_t rows, int64_t columns, int64_t depth,
                    Transpose transpose, double seconds = 0.1);

enum class RateUnit { flops, bytes };

struct Rate {
  std::string name;
  double per_second = 0;  // Bytes are those that the operation must read and write, once each.
  RateUnit unit = RateUnit::flops;
};

enum class Scale {
  tiny,  // For tests.
  cpu,   // About 2 s in all.
  gpu,   // Qwen2.5-1.5B at 8192 tokens: under 3 GB, and about 3 s in all.
};

// Times a layer's matmuls and attention, and the memory-bound kernels.
std::vector<Rate> measure_rates(Device& device, DType type, Scale scale);

}  // namespace zrun::check
