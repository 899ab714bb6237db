#pragma once

#include <functional>
#include <vector>

#include "core/numbers.h"

namespace zrun {

// Where `index` goes under a random permutation of [0, size), without storing the permutation.
int64_t permute(int64_t index, int64_t size, uint64_t key);

// Splits a corpus into training and validation samples, and orders the training samples in each epoch.
class SampleOrder {
 public:
  // `validation_size` is a fraction of the samples if it is below 1, and otherwise a number of samples.
  SampleOrder(int64_t samples, double validation_size, uint64_t seed, bool shuffle);

  int64_t training_samples() const { return samples_ - validation_samples_; }
  int64_t validation_samples() const { return validation_samples_; }

  int64_t training_sample(int64_t epoch, int64_t position) const;
  int64_t validation_sample(int64_t position) const { return split_sample(training_samples() + position); }

 private:
  int64_t split_sample(int64_t position) const;

  int64_t samples_;
  int64_t validation_samples_;
  uint64_t seed_;
  bool shuffle_;
};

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
