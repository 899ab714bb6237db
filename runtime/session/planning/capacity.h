#pragma once

#include "comm/communicator.h"
#include "runtime/session/planning/run_shape.h"

namespace zrun {

// The memory that one rank can have in one place.
struct Room {
  int64_t bytes = 0;
  int64_t swap_bytes = 0;
  std::string origin;      // As in "... is free on GPU 0".
  bool is_shared = false;  // It is a part of what several ranks have together.
};

// Tight: it may leave too little for the program and its libraries, or needs swap.
enum class Fit { no, tight, yes };

struct Capacity {
  // Absent if not known. A CPU has only the first.
  std::optional<Room> device;
  std::optional<Room> host;
  // If the device's room was measured after NCCL had taken its memory: the estimate that this has replaced.
  int64_t measured_nccl_estimate = 0;

  Fit fit(const Footprint& footprint) const;
  // What is needed and what there is, in the place that is shorter.
  std::string compare(const Footprint& footprint) const;
  // What NCCL has yet to take from the device's room.
  int64_t pending_nccl_bytes(const Footprint& footprint) const {
    return std::max<int64_t>(footprint.nccl_bytes - measured_nccl_estimate, 0);
  }
};

// Collective. The least that any rank of the job has now. The shape's Hardware must have been started.
Capacity measure_capacity(const RunShape& shape, std::optional<int> gpu, Communicator& communicator);

// What these ranks would have on this machine, or with `memory` on any. It opens no GPU.
Capacity expected_capacity(const RunShape& shape);

// The most that the process has held so far, libraries included. On a GPU, all that is in use there now.
int64_t measured_peak_bytes(std::optional<int> gpu);

}  // namespace zrun
