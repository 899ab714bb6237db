// Cross-entropy with its gradient. A block takes a row of logits.

#include <limits>
#include <numbers>

#include "compute/cuda/kernels.h"
#include "compute/cuda/rows.cuh"

namespace zrun::cuda {
namespace {

__device__ float exp_below(float logit, float largest) {
  return fast_exp2((logit - largest) * std::numbers::log2e_v<float>);
}

// The largest logit so far, and the sum of exp(logit - largest).
struct OnlineSoftmax {
  __device__ void add(const Pack& logits, int count = pack_elements) {
    const float before = largest;
#pragma unroll
    for (int i = 0; i < pack_elements; ++i) largest = std::fmax(largest, i < count ? logits[i] : before);
    sum *= exp_below(before, largest);
#pragma unroll
    for (int i = 0; i < pack_elements; ++i) sum += i < count ? exp_below(logits[i], largest) : 0;
  }

  __device__ OnlineSoftmax of_block() const {
    const float overall = largest_in_block(largest);
    return {overall, sum_over_block(sum * exp_below(largest, overall))};
  }

  float largest = std::numeric_limits<float>::lowest();
  float sum = 0;
};

// The rest of the operation, which the kernels share. The first thread reads the target's logit before any
// thread overwrites it, and corrects the target's gradient after all have written the softmax.
class RowLoss {
 public:
  explicit RowLoss(const op::CrossEntropy& op)
      : logits_(op.logits),
        d_logits_(op.d_logits),
        targets_(op.targets.row<int32_t>()),
        weights_(op.weights.row<float>()),
        losses_(op.losses.row<float>()),
        scale_(op.scale) {}

  // write_all(gradient) must store gradient(logits) for each of this thread's packs.
  template <class WriteAll>
  __device__ void finish(OnlineSoftmax own, const WriteAll& write_all) const {
    const int64_t row = blockIdx.x;
    const float at_target = threadIdx.x == 0 ? logits_.get(row, targets_[row]) : 0;
    const OnlineSoftmax softmax = own.of_block();
    if (threadIdx.x == 0) losses_[row] = std::log(softmax.sum) + (softmax.largest - at_target);
    if (!d_logits_) return;
    __syncthreads();
    const float factor = (weights_ != nullptr ? scale_ * weights_[row] : scale_) / softmax.sum;
    write_all([&](const Pack& logits) {
      return make_pack([&](int i) { return exp_below(logits[i], softmax.largest) * factor; });
    });
    __syncthreads();
    if (threadIdx.x != 0) return;
    d_logits_.set(row, targets_[row], (exp_below(at_target, softmax.largest) - softmax.sum) * factor);
  }

 private:
  Matrix logits_;
  Matrix d_logits_;
  const int32_t* targets_;
  const float* weights_;
  float* losses_;
  float scale_;
};

// For any type and alignment. It reads the row twice.
__global__ void cross_entropy_kernel(int64_t vocabulary, Matrix logits, Matrix d_logits, RowLoss loss) {
  const int64_t row = blockIdx.x;
  OnlineSoftmax softmax;
  for_own_packs(row, vocabulary, [&](Place at) { softmax.add(logits.load(at), at.count); });
  loss.finish(softmax, [&](const auto& gradient) {
    for_own_packs(row, vocabulary, [&](Place at) { d_logits.store(at, gradient(logits.load(at))); });
  });
}

// A row of Qwen's 151,936 logits takes 297 KiB, which no cache keeps for each block. But one block can hold
// it, in nearly all of an SM's registers and in the shared memory that every GPU has.
constexpr int register_packs = 26;
constexpr int most_shared_packs = 12;

// Makes the compiler widen the pack again, where it would keep the floats and run out of registers.
__device__ Bf16Pack reloaded(Bf16Pack pack) {
  asm volatile("" : "+r"(pack.pairs.x), "+r"(pack.pairs.y), "+r"(pack.pairs.z), "+r"(pack.pairs.w));
  return pack;
}

// Reads each logit once. A thread's packs lie `step` columns apart: the first are held in registers, the next
// `shared_packs` in shared memory, and only those of a still longer row are read twice.
__global__ void __launch_bounds__(most_row_threads)
    held_cross_entropy_kernel(int vocabulary, int shared_packs, Bf16s logits, Bf16s d_logits, RowLoss loss) {
  const int64_t row = blockIdx.x;
  const int step = static_cast<int>(blockDim.x) * pack_elements;
  const auto column_of = [&](int pack) {
    return (pack * step) + (static_cast<int>(threadIdx.x) * pack_elements);
  };
  const int own_packs = (vocabulary - column_of(0) + step - 1) / step;
  const auto exists = [&](int pack) { return pack < own_packs; };
  const auto shared = [&](int pack) -> Bf16Pack& {
    return dynamic_shared<Bf16Pack>()[((pack - register_packs) * blockDim.x) + threadIdx.x];
  };
  const int held_packs = register_packs + shared_packs;
  const auto for_shared_packs = [&](const auto& visit) {
#pragma unroll 1
    for (int pack = register_packs; pack < held_packs && exists(pack); ++pack) visit(pack);
  };
  const auto for_other_packs = [&](const auto& use) {
    load_own_packs<row_batch>(
        row, vocabulary, [&](Place at) { return logits.load(at); }, use, held_packs * step);
  };

  OnlineSoftmax softmax;
  for_shared_packs(
      [&](int pack) { start_copy(&shared(pack), logits.address({row, column_of(pack)}), true); });
  commit_copies();
  for_other_packs([&](Place /*at*/, const Pack& values) { softmax.add(values); });
  std::array<Bf16Pack, register_packs> held;
#pragma unroll
  for (int pack = 0; pack < register_packs; ++pack) {
    held[pack] = logits.load_or_zero(exists(pack), {row, column_of(pack)});
  }
  await_copies<0>();
  for_shared_packs([&](int pack) { softmax.add(shared(pack)); });
#pragma unroll
  for (int pack = 0; pack < register_packs; ++pack) {
    if (exists(pack)) softmax.add(held[pack]);
  }

  loss.finish(softmax, [&](const auto& gradient) {
    Place next{row, column_of(0)};
#pragma unroll
    for (int pack = 0; pack < register_packs; ++pack, next = next.shifted(step)) {
      if (exists(pack)) d_logits.store(next, gradient(reloaded(held[pack])));
    }
    for_shared_packs([&](int pack) { d_logits.store({row, column_of(pack)}, gradient(shared(pack))); });
    for_other_packs([&](Place at, const Pack& values) { d_logits.store(at, gradient(values)); });
  });
}

}  // namespace

void execute(const Queue& queue, const op::CrossEntropy& op) {
  if (!Bf16s::fits(op.logits, op.d_logits) || op.logits.rows == 0) {
    return launch_on_rows(cross_entropy_kernel, queue, op.logits, op.logits, op.d_logits, RowLoss(op));
  }
  const int64_t packs = op.logits.columns / pack_elements;
  const int threads = threads_for(ceil_div(packs, register_packs), most_row_threads);
  const auto shared_packs =
      static_cast<int>(std::clamp<int64_t>(ceil_div(packs, threads) - register_packs, 0, most_shared_packs));
  // One pack to spare: at exactly 48 KiB launch() would not ask for more, and the reductions need a little.
  const int shared_bytes = ((shared_packs * threads) + 1) * static_cast<int>(sizeof(Bf16Pack));
  launch(held_cross_entropy_kernel, {static_cast<unsigned>(op.logits.rows), threads, shared_bytes},
         queue.stream, static_cast<int>(op.logits.columns), shared_packs, op.logits, op.d_logits,
         RowLoss(op));
}

}  // namespace zrun::cuda
