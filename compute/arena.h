#pragma once

#include <array>
#include <numeric>

#include "compute/device.h"

namespace zrun {

enum class MemoryUse { weights, gradients, optimizer_state, activations, buffers };

// Every rank of a job takes the same shared buffers, and gets the same memory for them.
enum class MemoryPlace { device, pinned, shared };

struct MemoryPlan {
  using Bytes = std::array<int64_t, 5>;  // By use.
  Bytes on_device{};
  Bytes pinned{};
  Bytes shared{};
  int sharers = 1;

  // This and total_bytes() count a rank's part of the shared memory.
  int64_t bytes(MemoryUse use) const {
    return on_device.at(static_cast<size_t>(use)) + (shared.at(static_cast<size_t>(use)) / sharers);
  }
  int64_t pinned_bytes(MemoryUse use) const { return pinned.at(static_cast<size_t>(use)); }
  int64_t total_bytes() const {
    return std::accumulate(shared.begin(), shared.end(), total_own_bytes(),
                           [&](int64_t sum, int64_t bytes) { return sum + (bytes / sharers); });
  }
  int64_t total_own_bytes() const { return std::reduce(on_device.begin(), on_device.end()); }
  int64_t total_shared_bytes() const { return std::reduce(shared.begin(), shared.end()); }
  int64_t total_pinned_bytes() const { return std::reduce(pinned.begin(), pinned.end()); }
  bool operator==(const MemoryPlan&) const = default;
};

struct BufferSize {
  DType type = DType::f32;
  int64_t elements = 0;
};

// Hands out all of a run's buffers from one allocation in each place. The code that takes them runs twice: on
// a default Arena, which only counts, and then on one made from that count. So the plan cannot differ from
// the run.
class Arena {
 public:
  Arena() = default;
  // `shared` must have the plan's total_shared_bytes().
  Arena(Device& device, const MemoryPlan& plan, DeviceMemory shared = nullptr);

  // Returns a vector. On a counting arena it has no data, and must not be sliced.
  Tensor take(MemoryUse use, DType type, int64_t elements, MemoryPlace place = MemoryPlace::device);
  void set_sharers(int ranks) { taken_.sharers = ranks; }
  // For groups of vectors that are never in use at the same time. All groups share the largest one's memory.
  std::vector<std::vector<Tensor>> take_overlaid(MemoryUse use,
                                                 const std::vector<std::vector<BufferSize>>& groups);

  const MemoryPlan& taken() const { return taken_; }

 private:
  DeviceMemory memory_;
  DeviceMemory pinned_memory_;
  DeviceMemory shared_memory_;
  MemoryPlan plan_;
  MemoryPlan taken_;
};

}  // namespace zrun
