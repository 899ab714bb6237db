#pragma once

#include <functional>
#include <span>
#include <vector>

#include "core/numbers.h"

namespace zrun {

struct PackingOptions {
  int64_t most_samples = 200;       // The most samples in one pack.
  int64_t group_samples = 100'000;  // How many consecutive samples are packed at a time.
};

// The positions of a pack's samples in the epoch's order.
using Pack = std::vector<int64_t>;

// First-fit bin packing. No sample is split.
std::vector<Pack> pack_first_fit(std::span<const int64_t> lengths, int64_t capacity, int64_t most_samples);

// The packs of one epoch. Only one group of packs is in memory at a time.
class EpochPacks {
 public:
  using LengthAt = std::function<int64_t(int64_t position)>;

  EpochPacks(int64_t samples, LengthAt length_at, int64_t capacity, PackingOptions options);

  int64_t size() const { return group_ends_.back(); }
  const Pack& at(int64_t index);  // Valid until the next call.

 private:
  void pack_group(int64_t group);

  int64_t samples_;
  LengthAt length_at_;
  int64_t capacity_;
  PackingOptions options_;
  std::vector<int64_t> group_ends_;
  int64_t held_group_ = 0;
  std::vector<Pack> held_;
};

}  // namespace zrun
