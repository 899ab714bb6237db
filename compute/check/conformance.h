#pragma once

#include <functional>
#include <string>
#include <vector>

#include "compute/check/bench.h"

// Runs operations on the same seeded inputs on two devices, and compares everything that they write.
namespace zrun::check {

class Trial;

struct Case {
  std::string operation;  // Such as "RmsNormBackward". The cases of one operation are adjacent.
  std::string details;    // Such as "bf16, 131 x 48, in place".
  std::function<void(Trial&)> perform;
  bool large = false;  // Too slow for an emulated GPU; smaller cases cover the same flags.
};

// Every operation, type, flag and alias, at awkward sizes, strides and alignments.
std::vector<Case> conformance_cases();

// A few small cases for the start of a run. `tf32` allows for the rounding of fp32 inputs.
std::vector<Case> matmul_cases(DType type, bool tf32 = false);
// Forward and backward, with the model's grouping but fewer heads and a shorter window.
std::vector<Case> attention_cases(DType type, int64_t heads, int64_t kv_heads, int64_t head_size,
                                  int64_t window);
// The same for sampling.
std::vector<Case> cached_attention_cases(DType type, int64_t heads, int64_t kv_heads, int64_t head_size,
                                         int64_t window);

// The output that is furthest beyond, or else nearest to, its tolerance. A write to an input, or beside a
// view, is an infinite error.
struct Outcome {
  double error = 0;  // Relative: the larger of the whole tensor's, in the L2 norm, and the worst element's.
  double tolerance = 0;
  std::string output;  // Such as "d_x[3, 17]", with the worst element, or "x (an input, changed)".

  bool passed() const { return error <= tolerance; }  // NaN fails.
};

// These clear their benches, so a bench can run any number of cases. They pass on the devices' exceptions.
Outcome compare(const Case& which, Bench& tested, Bench& reference);

struct Tolerance {
  double relative = 0;
  // An element's error is relative to its own size, or to this many times its tensor's root mean square if
  // that is more: the error of a sum does not shrink where its terms cancel.
  double floor = 1;
};

struct Output {
  std::string name;
  int64_t columns = 0;
  Tolerance tolerance;
  std::vector<float> values;
};

struct Results {
  std::vector<Output> outputs;
  std::string stray_write;  // Empty if there was none.
};

// The two halves of compare(), for results that are used more than once.
Results run_case(const Case& which, Bench& bench);
Outcome compare(const Results& got, const Results& want);

}  // namespace zrun::check
