#include "compute/arena.h"

namespace zrun {

Arena::Arena(Device& device, const MemoryPlan& plan, DeviceMemory shared)
    : memory_(device.allocate(plan.total_own_bytes())),
      pinned_memory_(plan.total_pinned_bytes() > 0 ? device.allocate_pinned(plan.total_pinned_bytes())
                                                   : nullptr),
      shared_memory_(std::move(shared)),
      plan_(plan) {
  expect(shared_memory_ || plan.total_shared_bytes() == 0, "the shared memory that the plan has");
}

Tensor Arena::take(MemoryUse use, DType type, int64_t elements, MemoryPlace place) {
  constexpr int64_t alignment_bytes = 256;
  const auto index = static_cast<size_t>(place);
  const auto bytes_of =
      std::array{&MemoryPlan::on_device, &MemoryPlan::pinned, &MemoryPlan::shared}.at(index);
  const auto total = [&](const MemoryPlan& plan) {
    return std::reduce((plan.*bytes_of).begin(), (plan.*bytes_of).end());
  };
  const int64_t offset = total(taken_);
  (taken_.*bytes_of).at(static_cast<size_t>(use)) += round_up(stored_bytes(type, elements), alignment_bytes);
  if (!memory_) return Tensor::vector(nullptr, type, elements);
  expect(total(taken_) <= total(plan_), "buffers that fit the plan");
  std::byte* start = std::array{memory_.get(), pinned_memory_.get(), shared_memory_.get()}.at(index);
  return Tensor::vector(start + offset, type, elements);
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
