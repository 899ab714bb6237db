#pragma once

#include <array>
#include <numeric>

#include "compute/device.h"

namespace zrun {

enum class MemoryUse { weights, gradients, optimizer_state, activations, buffers };

struct MemoryPlan {
  std::array<int64_t, 5> bytes_by_use{};

  int64_t bytes(MemoryUse use) const { return bytes_by_use.at(static_cast<size_t>(use)); }
  int64_t total_bytes() const { return std::reduce(bytes_by_use.begin(), bytes_by_use.end()); }
  bool operator==(const MemoryPlan&) const = default;
};

// Hands out all of a run's buffers from one allocation. The code that takes them runs twice: on a default
// Arena, which only counts, and then on one made from that count. So the plan cannot differ from the run.
class Arena {
 public:
  Arena() = default;
  Arena(Device& device, const MemoryPlan& plan);

  // A vector. While counting it has no data, and must not be sliced.
  Tensor take(MemoryUse use, DType type, int64_t elements);

  const MemoryPlan& taken() const { return taken_; }

 private:
  DeviceMemory memory_;
  int64_t capacity_bytes_ = 0;
  MemoryPlan taken_;
};

}  // namespace zrun
