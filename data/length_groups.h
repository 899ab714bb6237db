#pragma once

#include <functional>
#include <vector>

#include "core/numbers.h"

namespace zrun {

// Reorders an epoch as transformers' LengthGroupedSampler does: groups of up to 50 batches are sorted by
// falling length, and the longest sample of all goes first. Only one group is in memory at a time.
class LengthGroups {
 public:
  using LengthAt = std::function<int64_t(int64_t position)>;

  LengthGroups(int64_t samples, LengthAt length_at, int64_t batch_size);

  // The position in the original order of the sample that is now at `position`.
  int64_t at(int64_t position);

 private:
  const std::vector<int64_t>& sorted_group(int64_t group);

  int64_t samples_;
  LengthAt length_at_;
  int64_t group_samples_;
  int64_t longest_group_ = 0;  // The group that has the longest sample.
  int64_t held_group_ = -1;
  std::vector<int64_t> held_;
};

}  // namespace zrun
