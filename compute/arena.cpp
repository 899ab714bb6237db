#include "compute/arena.h"

namespace zrun {

Arena::Arena(Device& device, const MemoryPlan& plan)
    : memory_(device.allocate(plan.total_bytes())),
      pinned_memory_(plan.total_pinned_bytes() > 0 ? device.allocate_pinned(plan.total_pinned_bytes())
                                                   : nullptr),
      plan_(plan) {}

Tensor Arena::take(MemoryUse use, DType type, int64_t elements, MemoryPlace place) {
  constexpr int64_t alignment_bytes = 256;
  const bool pinned = place == MemoryPlace::pinned;
  const int64_t offset = pinned ? taken_.total_pinned_bytes() : taken_.total_bytes();
  (pinned ? taken_.pinned : taken_.on_device).at(static_cast<size_t>(use)) +=
      round_up(stored_bytes(type, elements), alignment_bytes);
  if (!memory_) return Tensor::vector(nullptr, type, elements);
  expect(taken_.total_bytes() <= plan_.total_bytes() &&
             taken_.total_pinned_bytes() <= plan_.total_pinned_bytes(),
         "buffers that fit the plan");
  return Tensor::vector((pinned ? pinned_memory_ : memory_).get() + offset, type, elements);
}

std::vector<std::vector<Tensor>> Arena::take_overlaid(MemoryUse use,
                                                      const std::vector<std::vector<BufferSize>>& groups) {
  const MemoryPlan before = taken_;
  MemoryPlan largest = taken_;
  std::vector<std::vector<Tensor>> tensors(groups.size());
  for (size_t group = 0; group < groups.size(); ++group) {
    taken_ = before;
    for (const BufferSize& size : groups[group]) {
      tensors[group].push_back(take(use, size.type, size.elements));
    }
    if (taken_.bytes(use) > largest.bytes(use)) largest = taken_;
  }
  taken_ = largest;
  return tensors;
}

}  // namespace zrun
