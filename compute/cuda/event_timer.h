#pragma once

#include <deque>
#include <vector>

#include "compute/cuda/context.h"

namespace zrun::cuda {

// Times each operation of one stream on the GPU itself, between two events.
class EventTimer {
 public:
  EventTimer(Context& context, cudaStream_t stream) : context_(context), stream_(stream) {}

  void time(const char* name, const Operation& operation, const std::function<void()>& launch);

  // Adds the times so far to GpuOptions::operation_times. The stream must have caught up.
  void collect();

 private:
  struct Interval {
    std::string name;
    double flops;
    OwnedEvent begin;
    OwnedEvent end;
  };

  OwnedEvent record();
  void collect_oldest();

  Context& context_;
  cudaStream_t stream_;
  std::deque<Interval> pending_;
  std::vector<OwnedEvent> spare_;
};

}  // namespace zrun::cuda
