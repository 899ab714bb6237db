#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

namespace zrun {

// Hands out keys, the least first. Those that are there before `start` are sorted once, which keeps them out
// of the heap: one of millions misses the cache at most of its levels.
class MergeQueue {
 public:
  void clear() {
    sorted_.clear();
    heap_.clear();
  }

  void add_before_start(uint64_t key) { sorted_.push_back(key); }
  void start() { std::ranges::sort(sorted_, std::greater{}); }

  void add(uint64_t key) {
    heap_.push_back(key);
    std::ranges::push_heap(heap_, std::greater{});
  }

  bool empty() const { return sorted_.empty() && heap_.empty(); }

  uint64_t take() {
    const bool from_heap = sorted_.empty() || (!heap_.empty() && heap_.front() < sorted_.back());
    if (from_heap) std::ranges::pop_heap(heap_, std::greater{});
    std::vector<uint64_t>& keys = from_heap ? heap_ : sorted_;
    const uint64_t key = keys.back();
    keys.pop_back();
    return key;
  }

 private:
  std::vector<uint64_t> sorted_;
  std::vector<uint64_t> heap_;
};

}  // namespace zrun
