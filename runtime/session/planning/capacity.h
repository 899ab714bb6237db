#pragma once

#include "comm/job_control.h"
#include "runtime/session/planning/run_shape.h"

namespace zrun {

// The memory that one rank can have in one place.
struct MemoryLimit {
  int64_t bytes = 0;
  int64_t swap_bytes = 0;
  std::string origin;      // For messages, such as "free on GPU 0".
  bool is_shared = false;  // It is one rank's share of a pool that several ranks use.
};

// A tight fit needs swap, or may leave too little for the program and its libraries.
enum class Fit { no, tight, yes };

struct Capacity {
  // A limit is absent if it is not known. A CPU has only `device`.
  std::optional<MemoryLimit> device;
  std::optional<MemoryLimit> host;
  // The part of NCCL's estimate that is already allocated, if the limit was measured after NCCL had started.
  int64_t measured_nccl_estimate = 0;

  Fit fit(const Footprint& footprint) const;
  // A sentence that compares the need with the limit, for the device or the host, whichever is tighter.
  std::string compare(const Footprint& footprint) const;
  // The device memory that NCCL has yet to allocate.
  int64_t pending_nccl_bytes(const Footprint& footprint) const {
    return std::max<int64_t>(footprint.nccl_bytes - measured_nccl_estimate, 0);
  }
};

// Collective. The smallest limits of any rank, measured now. The shape's Hardware must have been started.
Capacity measure_capacity(const RunShape& shape, std::optional<int> gpu, JobControl& job);

// The limits that these ranks would have on this machine, or the key `memory` if it is set. It opens no GPU.
Capacity expected_capacity(const RunShape& shape);

// The process's peak memory so far, with its libraries and its part of the plan's shared memory. For a GPU,
// it is all the memory in use there now.
int64_t measured_peak_bytes(std::optional<int> gpu, const MemoryPlan& plan);

}  // namespace zrun
