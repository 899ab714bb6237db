#include "compute/arena.h"

namespace zrun {

Arena::Arena(Device& device, const MemoryPlan& plan)
    : memory_(device.allocate(plan.total_bytes())), capacity_bytes_(plan.total_bytes()) {}

Tensor Arena::take(MemoryUse use, DType type, int64_t elements) {
  constexpr int64_t alignment_bytes = 256;
  const int64_t offset = taken_.total_bytes();
  taken_.bytes_by_use.at(static_cast<size_t>(use)) +=
      round_up(elements * element_bytes(type), alignment_bytes);
  if (!memory_) return Tensor::vector(nullptr, type, elements);
  expect(taken_.total_bytes() <= capacity_bytes_, "buffers that fit the plan");
  return Tensor::vector(memory_.get() + offset, type, elements);
}

}  // namespace zrun
